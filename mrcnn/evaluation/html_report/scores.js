// The top of the page: figures, costs and tables.
const scores = data.scores;
const MEANINGS = [
  "A label that no detection accounts for",
  "A detection where no label fits",
  "A detection on a label of another class",
  "The right class, with an IoU from 0.1 to 0.5",
  "A second detection of one object",
];
const AP_COLUMNS = Object.keys(scores.metrics).flatMap((kind) => [[kind, "AP"], [kind, "AP50"]]);
const showClassRows = sortedTable(one("#classes"), [
  ["class"],
  ["objects", whole],
  ...[...AP_COLUMNS.map((column) => column.join(" ")), "precision", "recall"].map((name) => [name, fixed]),
]);
const showCommonestRows = sortedTable(one("#commonest"), [["kind"], ["true"], ["detected"], ["times", whole]]);

function showSubject() {
  one("#subject").append(named(data.title), ` on ${counted(scores.images, "image")} with ${counted(scores.labels, "label")}`);
  one("#remarks").append(...scores.remarks.map((text) => html("p", {}, text)));
}

function showFigures({ labels, found, right }) {
  const aps = AP_COLUMNS.filter(([kind, metric]) => metric === "AP" || kind === scores.shape);
  const figures = aps.map(([kind, metric]) => [scores.metrics[kind][metric], `${kind} ${metric}`, scores.intervals?.[metric][kind]]);
  figures.push([share(right, found), `precision from ${threshold}`], [share(right, labels), `recall from ${threshold}`]);
  if (scores.best) figures.push([scores.best.f1, `best F1, from ${scores.best.threshold}`]);
  const figure = ([value, name, ends]) =>
    html("div", { class: "figure" }, html("b", {}, fixed(value)), name, ends ? html("small", {}, `95% interval: ${interval(ends)}`) : []);
  one("#figures").replaceChildren(...figures.map(figure));
}

function showCosts(errors) {
  const largest = Math.max(0.01, ...Object.values(scores.costs));
  const byKind = grouped(errors, (error) => error.kind);
  const method = `The ${scores.shape} AP50 gained if that kind alone is put right, at all scores. The errors are counted from ${threshold}.`;
  const rows = ERROR_KINDS.map((name, kind) =>
    html(
      "div",
      { class: `cost kind-${kind}` },
      html("span", {}, html("b", {}, name), html("span", { class: "quiet" }, ` · ${counted(byKind.get(kind)?.length ?? 0, "error")}`)),
      html("b", {}, fixed(scores.costs[name] ?? null)),
      html("div", { class: "bar", style: `width: ${(100 * (scores.costs[name] ?? 0)) / largest}%` }),
      html("small", {}, MEANINGS[kind]),
    ),
  );
  one("#costs").replaceChildren(html("p", { class: "quiet" }, method), ...rows);
}

// `rowOf` gives the cells of a class id, and those of all classes for 0.
function showByClass(showRows, occurs, rowOf) {
  const occurring = [...data.classes.keys()].filter((id) => id && occurs(id));
  showRows(occurring.map((id) => [data.classes[id], ...rowOf(id)]), ["all", ...rowOf(0)]);
}

function showScores(errors) {
  const byClass = tallies();
  showFigures(byClass[0]);
  showCosts(errors);
  showThresholds();
  showByClass(showClassRows, (id) => byClass[id].labels + byClass[id].found, (id) => {
    const { labels, found, right } = byClass[id];
    const aps = AP_COLUMNS.map(([kind, metric]) => (id ? scores.byClass[`${kind}_${metric}`][id - 1] : scores.metrics[kind][metric]));
    return [labels, ...aps, share(right, found), share(right, labels)];
  });
  const name = (id) => (id ? data.classes[id] : "(nothing)");
  showCommonestRows(commonest(errors).map(([kind, truth, detected, times]) => [data.kinds[kind], name(truth), name(detected), times]));
  one("#commonest").hidden = !errors.length;
  const doubtful = errors.filter((error) => error.doubt).length;
  one("#doubts").textContent = doubtful ? `In ${doubtful} of the ${errors.length} errors the label may be at fault.` : "";
}
