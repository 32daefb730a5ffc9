// The counts and sizes of counts.py at the threshold that is set. Class id 0 stands for all classes together.
const counts = data.counts;
const intervalColumn = counts.intervals ? [["95% interval", interval]] : [];
const area = (value) => fixed(value, 0);
const showCountRows = sortedTable(one("#counts"), [
  ["class"],
  ["true", whole],
  ["found", whole],
  ["mean error", fixed],
  ...intervalColumn,
  ["bias", fixed],
  ...intervalColumn,
  ["true area", area],
  ["found area", area],
  ["area bias", fixed],
]);
let countTallies = [];

function median(values) {
  const sorted = Float64Array.from(values).sort();
  return values.length ? (sorted[(values.length - 1) >> 1] + sorted[values.length >> 1]) / 2 : null;
}

// Returns for each class id the [true, found] of each image with either, and the areas of its detections and matches.
function tallyCounts() {
  const byClass = data.classes.map(() => ({ pairs: [], areas: [], matchedArea: 0, labelledArea: 0 }));
  for (const image of Object.keys(data.images)) {
    const pairs = new Map(counts.byImage[image]?.map(([classId, count]) => [classId, [count, 0]]));
    for (const verdict of verdictsOf.get(Number(image)) ?? []) {
      if (verdict.kind === MISSED || !isKept(verdict)) continue;
      for (const classId of [0, verdict.classId]) {
        if (!pairs.has(classId)) pairs.set(classId, [0, 0]);
        pairs.get(classId)[1] += 1;
        if (verdict.area !== null) byClass[classId].areas.push(verdict.area);
        if (verdict.trueArea === null) continue;
        byClass[classId].matchedArea += verdict.area;
        byClass[classId].labelledArea += verdict.trueArea;
      }
    }
    for (const [classId, pair] of pairs) if (pair[0] !== counts.unknown) byClass[classId].pairs.push(pair);
  }
  return byClass;
}

function countRow(id) {
  const [{ pairs, areas, matchedArea, labelledArea }, labelled] = [countTallies[id], counts.byClass[id]];
  const found = sum(pairs.map(([, count]) => count));
  const error = sum(pairs.map(([truth, count]) => Math.abs(count - truth)));
  const ends = (name) => intervalColumn.map(() => (threshold === data.minScore ? counts.intervals[id][name] : null));
  return [
    labelled.true,
    found,
    share(error, labelled.images),
    ...ends("mean_error"),
    share(found - labelled.true, labelled.images),
    ...ends("bias"),
    labelled.true_area,
    median(areas),
    labelledArea ? matchedArea / labelledArea - 1 : null,
  ];
}

function showCounts() {
  countTallies = tallyCounts();
  showByClass(showCountRows, (id) => countTallies[id].pairs.length, countRow);
  one("#count-intervals").hidden = !counts.intervals || threshold === data.minScore;
}

// Plots the chosen class, or else the commonest ones. Images with the same two counts share a larger dot.
function showFoundAgainstTrue(chosenClass) {
  const occurring = [...countTallies.keys()].filter((id) => id && countTallies[id].pairs.length);
  const shown = occurring
    .filter((id) => !chosenClass || id === chosenClass)
    .sort((a, b) => counts.byClass[b].true - counts.byClass[a].true)
    .slice(0, LINE_COLOURS.length);
  const most = shown.flatMap((id) => countTallies[id].pairs).reduce((most, pair) => Math.max(most, ...pair), 1);
  const top = 5 * Math.ceil(most / 5);
  const dots = shown.flatMap((id, at) =>
    [...grouped(countTallies[id].pairs, String).values()].map(({ 0: [truth, found], length }) => {
      const dot = { cx: chartX(truth / top), cy: chartY(found / top), r: 3.5 + Math.log2(length), color: LINE_COLOURS[at] };
      return svg("circle", dot, svg("title", {}, `${data.classes[id]}: ${truth} true, ${found} found, in ${counted(length, "image")}`));
    }),
  );
  const which = !chosenClass && shown.length < occurring.length ? " These are the commonest classes; the filter below shows any other." : "";
  const sentence = `The objects of a class in an image, from ${threshold}. A larger dot is more images. Under the line, too few are found.${which}`;
  showChart("#found-against-true", sentence, ["true", "found"], shown.map((id) => data.classes[id]), [guide([0, 0], [1, 1]), ...dots], top);
}
