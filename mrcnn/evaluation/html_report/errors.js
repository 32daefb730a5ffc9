// The filters, and the three lists and the viewer that follow them.
const errors = data.errors.map(([image, kind, classId, score, box, trueClass, iou, label, found, doubt, suspicion]) =>
  ({ image, kind, classId, score, box, trueClass, iou, label, found, doubt, suspicion }));
const imageName = (image) => data.images[image][0];
const className = (id) => named(data.classes[id]);
const withoutPicture = (image) => (data.pictures[image] ? [] : [html("span", { class: "quiet" }, "No picture in this report")]);
let minScore = data.minScore;
let byImage = new Map();

function described({ kind, classId, score, trueClass, iou }) {
  const head = [kindKey(kind), html("b", {}, data.kinds[kind]), ": ", className(classId)];
  if (kind === MISSED) return score === null ? head : [...head, `, seen only at ${fixed(score, 2)}`];
  const label = trueClass && trueClass !== classId ? [", labelled ", className(trueClass)] : iou ? [`, IoU ${fixed(iou, 2)}`] : [];
  return [...head, ` at ${fixed(score, 2)}`, ...label];
}

function doubted({ doubt, classId, score, trueClass }) {
  if (doubt === "no object") return ["Labelled ", className(classId), ", and the model sees nothing"];
  const start = doubt === "no label" ? ["No label"] : ["Labelled ", className(trueClass)];
  return [...start, ", and the model sees ", className(classId), ` at ${fixed(score, 2)}`];
}

function view(image, first = null) {
  const own = byImage.get(image);
  const zoom = (error) => one("#large").replaceChildren(overlay(image, error ? [error] : own, minScore, { focus: error?.box, lines: 40 }));
  one("#viewer h2").replaceChildren(named(imageName(image)), " ", ...withoutPicture(image));
  one("#whole").onclick = () => zoom(null);
  paged(one("#own"), own, 50, (error) => html("button", { click: () => zoom(error) }, described(error)));
  zoom(first);
  one("#viewer").showModal();
}

function card(image, focus, picture, text) {
  const name = html("span", { class: "name quiet" }, named(imageName(image)));
  return html("button", { class: "card", click: () => view(image, focus) }, picture, text, name, withoutPicture(image));
}

function closeUp(error, rank) {
  const picture = overlay(error.image, [error], minScore, { focus: error.box });
  return card(error.image, error, picture, html("span", {}, html("b", {}, `${rank + 1}. `), doubted(error)));
}

function imageCard([image, own]) {
  const counts = data.kinds.flatMap((name, kind) => {
    const count = own.filter((error) => error.kind === kind).length;
    return count ? [html("span", {}, kindKey(kind), `${count} ${name}`)] : [];
  });
  return card(image, null, overlay(image, own, minScore, { lines: 20 }), html("span", { class: "legend" }, counts));
}

function tableRow(error) {
  const cells = [
    named(imageName(error.image)),
    [kindKey(error.kind), data.kinds[error.kind]],
    className(error.classId),
    fixed(error.score),
    error.trueClass ? className(error.trueClass) : "–",
    fixed(error.iou, 2),
    error.box.map(Math.round).join(", "),
    error.doubt ?? "",
  ];
  const open = () => view(error.image, error);
  const events = { click: open, keyup: (event) => event.key === "Enter" && open() };
  return html("tr", { tabindex: 0, ...events }, cells.map((cell) => html("td", {}, cell)));
}

function applyFilters() {
  const chosenClass = Number(one("#class").value);
  const kinds = [...document.querySelectorAll("#kinds input")].map((box) => box.checked);
  const search = one("#search").value.toLowerCase();
  const passing = errors.filter(
    (error) =>
      kinds[error.kind] &&
      (error.kind === MISSED || error.score >= minScore) &&
      (!chosenClass || error.classId === chosenClass || error.trueClass === chosenClass) &&
      (!search || imageName(error.image).toLowerCase().includes(search)),
  );
  byImage = new Map();
  for (const error of passing) {
    if (!byImage.has(error.image)) byImage.set(error.image, []);
    byImage.get(error.image).push(error);
  }
  const hasPicture = (image) => Number(image in data.pictures);
  const worst = [...byImage].sort(([a, ofA], [b, ofB]) => hasPicture(b) - hasPicture(a) || ofB.length - ofA.length);
  const certainty = (error) => (error.kind === MISSED ? -1 : error.score);
  one("#score-value").value = minScore;
  paged(one("#label-errors"), passing.filter((error) => error.doubt), 12, closeUp);
  paged(one("#worst"), worst, 12, imageCard);
  paged(one("#errors"), passing.sort((a, b) => certainty(b) - certainty(a)), 50, tableRow);
  showCurves(chosenClass);
}

function setUpFilters() {
  const used = new Set([...Object.keys(scores.curves).map(Number), ...errors.map((error) => error.classId)]);
  one("#class").append(...[...used].sort((a, b) => a - b).map((id) => html("option", { value: id }, data.classes[id])));
  one("#kinds").append(
    ...data.kinds.map((name, kind) => html("label", {}, html("input", { type: "checkbox", checked: "" }), kindKey(kind), name)),
  );
  one("#score").value = minScore;
  one("#score").addEventListener("input", (event) => (minScore = Number(event.target.valueAsNumber.toFixed(2))));
  one("#filters").addEventListener("submit", (event) => event.preventDefault());
  document.addEventListener("input", ({ target }) => {
    const layer = target.dataset.overlay;
    if (!layer) return applyFilters();
    document.body.classList.toggle(`no-${layer}`, !target.checked);
    document.querySelectorAll(`[data-overlay=${layer}]`).forEach((box) => (box.checked = target.checked));
  });
}

function showLimits() {
  const shown = Object.keys(data.pictures).length;
  const sentences = [`errors.csv has those from a score of ${data.minScore}. Lower the filter to see less sure ones too.`];
  if (data.unlisted) sentences.push(`This page lists ${counted(errors.length, "error")}, and leaves out ${data.unlisted.toLocaleString("en")} more.`);
  one("#limits").append(sentences.join(" "));
  if (errors.some((error) => !data.pictures[error.image])) {
    one("#worst p").append(` The report holds ${counted(shown, "picture")}. The images without one follow those, with their errors' boxes alone.`);
  }
}

showFigures();
showCosts();
showThresholds();
showTables();
showLimits();
setUpFilters();
applyFilters();
