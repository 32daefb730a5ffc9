// The top of the page: figures, costs, curves and tables.
const scores = data.scores;
const MEANINGS = [
  "A label that no detection accounts for",
  "A detection where no label fits",
  "A detection on a label of another class",
  "The right class, with an IoU from 0.1 to 0.5",
  "A second detection of one object",
];
const LINE_COLOURS = ["var(--accent)", "#e08a00", "#1fa566", "#d1497f", "#8b62d9", "#6b8794"];

function showFigures() {
  const figures = Object.entries(scores.metrics).map(([kind, values]) => [values.AP, `${kind} AP`]);
  figures.push([scores.metrics[scores.shape].AP50, `${scores.shape} AP50`]);
  figures.push([scores.precision, `precision from ${data.minScore}`], [scores.recall, `recall from ${data.minScore}`]);
  if (scores.best) figures.push([scores.best.f1, `best F1, from ${scores.best.threshold}`]);
  one("#subject").append(named(data.title), ` on ${counted(scores.images, "image")} with ${counted(scores.labels, "label")}`);
  one("#figures").append(
    ...figures.map(([value, name]) => html("div", { class: "figure" }, html("b", {}, fixed(value)), html("span", { class: "quiet" }, name))),
  );
  one("#remarks").append(...scores.remarks.map((text) => html("p", {}, text)));
}

function showCosts() {
  const largest = Math.max(0.01, ...Object.values(scores.costs));
  const method = `The ${scores.shape} AP50 gained if that kind alone is put right, at all scores. Counts are from ${data.minScore}.`;
  const rows = data.kinds.map((name, kind) =>
    html(
      "div",
      { class: `cost kind-${kind}` },
      html("span", {}, html("b", {}, name), html("span", { class: "quiet" }, ` · ${counted(scores.counts[name], "error")}`)),
      html("b", {}, fixed(scores.costs[name] ?? null)),
      html("div", { class: "bar", style: `width: ${(100 * (scores.costs[name] ?? 0)) / largest}%` }),
      html("small", {}, MEANINGS[kind]),
    ),
  );
  one("#costs").append(html("p", { class: "quiet" }, method), ...rows);
}

// `lines` are [name, values from x = 0 to 1]. They are drawn from x = `from`, and `mark` is an x to point out.
function chart(lines, xName, yName, from = 0, mark = null) {
  const x = (value) => 42 + 308 * value;
  const y = (value) => 238 - 228 * value;
  const axes = [0, 0.2, 0.4, 0.6, 0.8, 1].flatMap((tick) => [
    svg("path", { class: "grid", d: `M${x(0)} ${y(tick)}H${x(1)}M${x(tick)} ${y(0)}V${y(1)}` }),
    svg("text", { x: x(tick), y: 253, "text-anchor": "middle" }, tick),
    svg("text", { x: 36, y: y(tick) + 4, "text-anchor": "end" }, tick),
  ]);
  axes.push(svg("text", { x: x(0.5), y: 270, "text-anchor": "middle" }, xName));
  axes.push(svg("text", { transform: `translate(10 ${y(0.5)}) rotate(-90)`, "text-anchor": "middle" }, yName));
  if (mark !== null) axes.push(svg("path", { d: `M${x(mark)} ${y(0)}V${y(1)}`, stroke: "var(--quiet)", "stroke-dasharray": "3 4" }));
  const paths = lines.map(([, values], line) => {
    const points = values.map((value, at) => [at / (values.length - 1), value]).filter(([at]) => at >= from);
    return svg("path", { d: `M${points.map(([at, value]) => `${x(at)} ${y(value)}`).join(" ")}`, stroke: LINE_COLOURS[line] });
  });
  const keys = lines.map(([name], line) => html("span", {}, html("i", { class: "key", style: `--kind: ${LINE_COLOURS[line]}` }), named(name)));
  const picture = svg("svg", { class: "chart", viewBox: "0 0 360 276", role: "img", "aria-label": `${yName} by ${xName}` }, axes, paths.reverse());
  return [picture, html("div", { class: "legend" }, keys)];
}

// The mean of all classes, beside the chosen class, or else beside the weakest ones.
function showCurves(chosenClass) {
  const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
  const curves = Object.entries(scores.curves).sort(([, a], [, b]) => mean(a) - mean(b));
  const shown = curves.filter(([id]) => !chosenClass || Number(id) === chosenClass).slice(0, LINE_COLOURS.length - 1);
  const lines = shown.map(([id, values]) => [data.classes[id], values]);
  if (curves.length > 1) lines.unshift(["all classes", curves[0][1].map((_, at) => mean(curves.map(([, values]) => values[at])))]);
  const which = !chosenClass && shown.length < curves.length ? " These are the weakest classes; the filter below shows any other." : "";
  one("#precision-recall").replaceChildren(
    html("p", { class: "quiet" }, `By ${"mask" in scores.metrics ? "mask" : "box"} at IoU 0.5.${which}`),
    ...chart(lines, "recall", "precision"),
  );
}

function showThresholds() {
  const lines = ["F1", "precision", "recall"].map((name, at) => [name, scores.byThreshold[at]]);
  const text = scores.best ? `The dashed line is at the best F1, ${scores.best.threshold}.` : "No detection is right.";
  one("#thresholds").append(
    html("p", { class: "quiet" }, text),
    ...chart(lines, "lowest score kept", "all classes together", scores.floor, scores.best?.threshold ?? null),
  );
}

function showTables() {
  for (const [title, [heading, ...rows]] of scores.tables) {
    const isCount = (column) => ["objects", "times"].includes(heading[column]);
    const cell = (value, column) => html("td", {}, typeof value === "string" ? named(value) : fixed(value, isCount(column) ? 0 : 3));
    const head = html("tr", {}, heading.map((name) => html("th", {}, name)));
    const table = html("table", {}, head, rows.map((row) => html("tr", {}, row.map(cell))));
    one("#tables").append(html("section", { class: "panel" }, html("h2", {}, title), html("div", { class: "scrolling" }, table)));
  }
}
