// The result of one photo: the picture, the list of its objects, and which of them is singled out.

const element = id => document.getElementById(id);
// The colours are light enough for a black caption at every hue.
const colourOf = index => `hsl(${index * 137.5 % 360} 90% 66%)`;
// A row is `chosen` by a click or the keyboard. The row that the mouse has `pointed` at since then takes its place.
const view = {answer: null, objects: [], chosen: null, pointed: null};

function showResult(answer) {
  const objects = answer.objects.map((object, index) =>
    ({...object, colour: colourOf(index), path: object.mask && maskPath(object.mask)}));
  Object.assign(view, {answer, objects, chosen: null, pointed: null});
  element("photo").src = answer.preview;
  element("picture").style.setProperty("--ratio", answer.width / answer.height);
  element("objects").replaceChildren();
  objects.forEach(addRow);
  element("list").hidden = !objects.length;
  element("result").hidden = false;
  element("list").scrollTop = 0;  // This would have no effect while the list is hidden.
  scrollTo(0, 0);
  redraw();
}

function addRow(object) {
  const row = object.row = element("objects").insertRow();
  for (const text of [object.class, object.score_text]) row.insertCell().textContent = text;
  row.style.setProperty("--colour", object.colour);
  row.tabIndex = 0;
}

// The highlight and the overlay are both set here, so that they cannot disagree.
function redraw() {
  if (element("result").hidden) return;
  const singled = view.pointed ?? view.chosen;
  for (const {row} of view.objects) row.ariaCurrent = row === singled ? "true" : null;
  drawOverlay(view.answer, view.objects.filter(({row}) => !singled || row === singled));
}

function choose(row) {
  Object.assign(view, {chosen: row, pointed: null});
  redraw();
}

function toggle(row) {
  choose(row === view.chosen ? null : row);
}

function pointAt(row) {
  if (row === view.pointed) return;
  view.pointed = row;
  redraw();
}

function chooseByKeyboard(row) {
  choose(row);
  element("result").scrollIntoView({block: "nearest"});  // In a low window, the page itself scrolls too.
}

const ROW_KEYS = {
  ArrowDown: row => row.nextElementSibling?.focus(),
  ArrowUp: row => row.previousElementSibling?.focus(),
  Home: row => row.parentNode.firstElementChild.focus(),
  End: row => row.parentNode.lastElementChild.focus(),
  Enter: toggle,
  " ": toggle,
};

const rows = element("objects");
rows.onclick = ({target}) => toggle(target.closest("tr"));
// Only a mouse that moves counts, since rows also pass under a resting one when the keyboard scrolls the list.
rows.onpointermove = ({target, pointerType}) => pointAt(pointerType === "touch" ? null : target.closest("tr"));
rows.onpointerleave = () => pointAt(null);
rows.addEventListener("focusin", ({target}) => {
  if (target.matches(":focus-visible")) chooseByKeyboard(target);
});
rows.onkeydown = event => {
  if (!(event.key in ROW_KEYS) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  ROW_KEYS[event.key](event.target);
};
element("picture").onclick = () => choose(null);
addEventListener("keydown", ({key}) => {
  if (key === "Escape") choose(null);
});
new ResizeObserver(redraw).observe(element("picture"));
