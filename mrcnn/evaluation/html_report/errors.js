// The three lists of errors, and the viewer that opens from them.
const TAP_ZOOM = 3;
const withoutPicture = (image) => (data.pictures[image] ? [] : [html("span", { class: "quiet" }, "No picture in this report")]);
const showDoubtful = pagedList(one("#label-errors"), 12, doubtCard);
const showWorst = pagedList(one("#worst"), 12, imageCard);
const showRows = pagedList(one("#errors"), 50, tableRow);
const showOwn = pagedList(one("#own"), 50, viewerRow);
let byImage = new Map(); // These are the errors that pass the filters.
let viewed = { image: null, error: null, square: null };

function described({ kind, classId, score, trueClass, iou }) {
  const head = [kindKey(kind), html("b", {}, data.kinds[kind]), ": ", className(classId)];
  if (kind === MISSED) return score === null ? head : [...head, `, seen only at ${fixed(score)}`];
  const label = trueClass && trueClass !== classId ? [", labelled ", className(trueClass)] : iou ? [`, IoU ${fixed(iou, 2)}`] : [];
  return [...head, ` at ${fixed(score)}`, ...label];
}

function doubted({ doubt, classId, score, trueClass }) {
  if (doubt === "no object") return ["Labelled ", className(classId), ", and the model sees nothing"];
  const start = doubt === "no label" ? ["No label"] : ["Labelled ", className(trueClass)];
  return [...start, ", and the model sees ", className(classId), ` at ${fixed(score, 2)}`];
}

function viewerRow(error) {
  const row = html("button", { type: "button", "aria-current": error === viewed.error, click: () => zoom(error) }, described(error));
  return Object.assign(row, { error });
}

// Shows one error close up, or else a square of the image, or else the whole image.
function zoom(error = null, square = error && closeUpOf(error.box)) {
  viewed = { image: viewed.image, error, square };
  one("#large").replaceChildren(overlay(viewed.image, error ? [error] : byImage.get(viewed.image), square));
  one("#large").classList.toggle("close", Boolean(square));
  for (const row of all("#own .items button")) row.setAttribute("aria-current", row.error === error);
}

// A click on the whole image zooms in on that place, and the next click zooms out.
function toggleZoom({ clientX, clientY }) {
  if (viewed.square) return zoom();
  const frame = one("#large").getBoundingClientRect();
  const { box: [left, top], scale } = viewOf(viewed.image, frame, null);
  const side = Math.min(frame.width, frame.height) / scale / TAP_ZOOM;
  zoom(null, [left + (clientX - frame.x) / scale, top + (clientY - frame.y) / scale, side]);
}

function view(image, error = null) {
  const [own, [, width, height]] = [byImage.get(image), data.images[image]];
  viewed = { image, error, square: null };
  one("#viewer h2").replaceChildren(copyable(imageName(image)), ...withoutPicture(image));
  one("#large").style.setProperty("--aspect", width / height);
  showOwn(own, Math.max(own.indexOf(error), 0));
  zoom(error);
  one("#viewer").showModal();
  one("#own").scrollTop = 0;
  one("#own [aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

// The name lies outside the button, since the text of a button cannot be selected.
function card(image, error, picture, text) {
  const opener = html("button", { type: "button", class: "opener", click: () => view(image, error) }, picture, text);
  return html("div", { class: "card" }, opener, copyable(imageName(image)), withoutPicture(image));
}

function doubtCard(error, rank) {
  const picture = overlay(error.image, [error], closeUpOf(error.box));
  return card(error.image, error, picture, html("span", {}, html("b", {}, `${rank + 1}. `), doubted(error)));
}

function imageCard([image, own]) {
  const byKind = [...grouped(own, (error) => error.kind)].sort(([a], [b]) => a - b);
  const legend = byKind.map(([kind, { length }]) => html("span", {}, kindKey(kind), `${length} ${data.kinds[kind]}`));
  return card(image, null, overlay(image, own), html("span", { class: "legend" }, legend));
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
  // Dragging across a name selects it, and does not open the viewer.
  const click = ({ currentTarget: row }) => {
    const selection = getSelection();
    if (selection.isCollapsed || !row.contains(selection.anchorNode)) view(error.image, error);
  };
  const keydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // The same key press would otherwise reach the button that the viewer focuses.
    view(error.image, error);
  };
  return html("tr", { tabindex: 0, click, keydown }, cells.map((cell) => html("td", {}, cell)));
}

function showErrors(passing) {
  const listed = passing.filter((error) => error.box);
  byImage = grouped(listed, (error) => error.image);
  const hasPicture = (image) => Number(image in data.pictures);
  const worst = [...byImage].sort(([a, ofA], [b, ofB]) => hasPicture(b) - hasPicture(a) || ofB.length - ofA.length);
  const certainty = (error) => (error.kind === MISSED ? -1 : error.score);
  showDoubtful(listed.filter((error) => error.doubt).sort((a, b) => b.suspicion - a.suspicion));
  showWorst(worst);
  showRows(listed.sort((a, b) => certainty(b) - certainty(a)));
  const [unlisted, pictures] = [passing.length - listed.length, Object.keys(data.pictures).length];
  one("#unlisted").textContent = unlisted ? `The lists leave out ${whole(unlisted)} more, which the figures above count.` : "";
  one("#unpictured").textContent = worst.every(([image]) => hasPicture(image))
    ? ""
    : `The report holds ${counted(pictures, "picture")}. The images without one follow those, with their errors' boxes alone.`;
}
