// The charts. Each is drawn in a square of values from 0 to 1.
const LINE_COLOURS = ["var(--accent)", "#e08a00", "#1fa566", "#d1497f", "#8b62d9", "#6b8794"];
const chartX = (value) => 46 + 300 * value;
const chartY = (value) => 238 - 228 * value;
const chartPath = (points) => `M${points.map(([x, y]) => `${chartX(x)} ${chartY(y)}`).join(" ")}`;
const guide = (from, to) => svg("path", { class: "guide", d: chartPath([from, to]) });
const mean = (values) => sum(values) / values.length;

// Shows `marks` between axes that run from 0 to `top`, under a sentence. `names` are those of LINE_COLOURS.
function showChart(selector, sentence, [xName, yName], names, marks, top = 1) {
  const axes = [0, 1, 2, 3, 4, 5].flatMap((step) => [
    svg("path", { class: "grid", d: chartPath([[0, step / 5], [1, step / 5]]) + chartPath([[step / 5, 0], [step / 5, 1]]) }),
    svg("text", { x: chartX(step / 5), y: 253, "text-anchor": "middle" }, (step * top) / 5),
    svg("text", { x: 40, y: chartY(step / 5) + 4, "text-anchor": "end" }, (step * top) / 5),
  ]);
  axes.push(svg("text", { x: chartX(0.5), y: 270, "text-anchor": "middle" }, xName));
  axes.push(svg("text", { transform: `translate(10 ${chartY(0.5)}) rotate(-90)`, "text-anchor": "middle" }, yName));
  const keys = names.map((name, at) => html("span", {}, html("i", { class: "key", style: `--kind: ${LINE_COLOURS[at]}` }), named(name)));
  one(selector).replaceChildren(
    html("p", { class: "quiet" }, sentence),
    svg("svg", { class: "chart", viewBox: "0 0 360 276", role: "img", "aria-label": `${yName} by ${xName}` }, axes, marks),
    html("div", { class: "legend" }, keys),
  );
}

// Each of `lines` has evenly spaced values from x = 0 to 1, and is drawn from x = `from`. The first lies on top.
function curves(lines, from = 0) {
  const points = (values) => values.map((value, at) => [at / (values.length - 1), value]).filter(([x]) => x >= from);
  return lines.map((values, at) => svg("path", { d: chartPath(points(values)), stroke: LINE_COLOURS[at] })).reverse();
}

// Shows the mean of all classes beside the chosen class, or else beside the weakest ones.
function showPrecisionAndRecall(chosenClass) {
  const byClass = Object.entries(data.scores.curves).sort(([, a], [, b]) => mean(a) - mean(b));
  const shown = byClass.filter(([id]) => !chosenClass || Number(id) === chosenClass).slice(0, LINE_COLOURS.length - 1);
  const [names, lines] = [shown.map(([id]) => data.classes[id]), shown.map(([, values]) => values)];
  if (byClass.length > 1) {
    names.unshift("all classes");
    lines.unshift(byClass[0][1].map((_, at) => mean(byClass.map(([, values]) => values[at]))));
  }
  const which = !chosenClass && shown.length < byClass.length ? " These are the weakest classes; the filter below shows any other." : "";
  showChart("#precision-recall", `By ${data.scores.shape} at IoU 0.5.${which}`, ["recall", "precision"], names, curves(lines));
}

function showThresholds() {
  const { best, byThreshold, floor } = data.scores;
  const advice = best ? `F1 is best from ${best.threshold}.` : "No detection is right.";
  const marks = [guide([threshold, 0], [threshold, 1]), ...curves(byThreshold, floor)];
  const axes = ["lowest score kept", "all classes together"];
  showChart("#thresholds", `${advice} The dashed line is at ${threshold}.`, axes, ["F1", "precision", "recall"], marks);
}
