// The threshold, which the whole page follows, and the filters, which the lists follow.
const LOWEST = Math.min(data.scores.floor, data.minScore); // The report knows nothing about detections under this score.
let errors = [];

function applyFilters() {
  const chosenClass = Number(one("#class").value);
  const kinds = all("#kinds input").map((box) => box.checked);
  const search = one("#search").value.toLowerCase();
  const passes = (error) =>
    kinds[error.kind] &&
    (!chosenClass || error.classId === chosenClass || error.trueClass === chosenClass) &&
    (!search || imageName(error.image).toLowerCase().includes(search));
  showErrors(errors.filter(passes));
  showPrecisionAndRecall(chosenClass);
  showFoundAgainstTrue(chosenClass);
}

// `source` is a control in which the user is typing, and keeps its text.
function setThreshold(value, source = null) {
  threshold = value;
  for (const control of all("#threshold input")) if (control !== source) control.value = value;
  for (const button of all("#threshold button")) button.setAttribute("aria-pressed", Number(button.value) === value);
  for (const place of all(".threshold")) place.textContent = value;
  one("#lowest").hidden = value > LOWEST || !LOWEST;
  one("#moved").hidden = value === data.minScore;
  errors = verdicts.filter(isError);
  showScores(errors);
  showCounts();
  applyFilters();
}

function setUpThreshold() {
  const preset = (name, value) => html("button", { type: "button", value, click: () => setThreshold(value) }, `${name} ${value}`);
  one("#presets").append(preset("As scored:", data.minScore), ...(scores.best ? [preset("Best F1:", scores.best.threshold)] : []));
  for (const place of all(".scored-at")) place.textContent = data.minScore;
  one("#score-value").min = LOWEST;
  one("#score").addEventListener("input", ({ target }) => setThreshold(Math.max(target.valueAsNumber, LOWEST)));
  one("#score-value").addEventListener("input", ({ target }) => target.validity.valid && setThreshold(target.valueAsNumber, target));
  // A number that is unfinished or out of range gives way to the threshold in force.
  one("#score-value").addEventListener("blur", ({ target }) => (target.value = threshold));
}

function setUpFilters() {
  const used = [...new Set(verdicts.map((verdict) => verdict.classId))].sort((a, b) => a - b);
  one("#class").append(...used.map((id) => html("option", { value: id }, data.classes[id])));
  one("#kinds").append(
    ...ERROR_KINDS.map((name, kind) => html("label", {}, html("input", { type: "checkbox", checked: "" }), kindKey(kind), name)),
  );
  for (const selector of ["#class", "#kinds", "#search"]) one(selector).addEventListener("input", applyFilters);
  for (const box of all("[data-overlay]")) {
    box.addEventListener("input", () => {
      document.body.classList.toggle(`no-${box.dataset.overlay}`, !box.checked);
      for (const twin of all(`[data-overlay=${box.dataset.overlay}]`)) twin.checked = box.checked;
    });
  }
}

// A browser takes an element under a sticky bar for visible, so it would leave the keyboard's focus hidden there.
function keepFocusInSight({ target }) {
  const isAbove = (bar) => bar.compareDocumentPosition(target) === Node.DOCUMENT_POSITION_FOLLOWING;
  const covered = Math.max(0, ...all(".controls").filter(isAbove).map((bar) => bar.getBoundingClientRect().bottom));
  const hidden = covered + 4 - target.getBoundingClientRect().top;
  if (covered && hidden > 0 && target.matches(":focus-visible")) scrollBy(0, -hidden);
}

for (const form of all("form.controls")) form.addEventListener("submit", (event) => event.preventDefault());
one("main").addEventListener("focusin", keepFocusInSight);
one("#whole").addEventListener("click", () => zoom());
one("#large").addEventListener("click", toggleZoom);
showSubject();
setUpThreshold();
setUpFilters();
setThreshold(data.minScore);
