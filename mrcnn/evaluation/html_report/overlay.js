// An image with its labels, its detections and its errors drawn over it.
const CAPTION_SIZE = 13; // The captions have this height in the screen's pixels, however far the view is zoomed.
const MOST_CAPTIONED = 0.15; // Captions cover at most this share of a view.
const ruler = Object.assign(document.createElement("canvas").getContext("2d"), { font: `600 ${CAPTION_SIZE}px system-ui, sans-serif` });

const outlineOf = ({ outline, box: [x1, y1, x2, y2] }) => outline || `M${x1} ${y1}H${x2}V${y2}H${x1}Z`;
const clamp = (value, most) => Math.max(Math.min(value, most), 0);
const meet = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

// Returns the square [middle x, middle y, side] that shows a box close up.
function closeUpOf([x1, y1, x2, y2]) {
  return [(x1 + x2) / 2, (y1 + y2) / 2, Math.max(data.closeUp.context * Math.max(x2 - x1, y2 - y1), data.closeUp.least)];
}

// Returns the box of the image that fills a `frame` of the screen, and its scale. It shows `square`, or else everything.
function viewOf(image, frame, square) {
  const [, width, height] = data.images[image];
  const [x, y, side] = square ?? [0, 0, Infinity];
  const scale = Math.max(Math.min(frame.width, frame.height) / side, Math.min(frame.width / width, frame.height / height));
  const span = (middle, seen, length) => {
    const start = seen > length ? (length - seen) / 2 : clamp(middle - seen / 2, length - seen);
    return [start, start + seen];
  };
  const [[left, right], [top, bottom]] = [span(x, frame.width / scale, width), span(y, frame.height / scale, height)];
  return { box: [left, top, right, bottom], scale };
}

// The photo, and those of its sharper tiles that the view is close enough to need.
function backdrop(image, view, isClose) {
  const [, width, height] = data.images[image];
  if (!data.pictures[image]) return [svg("rect", { width, height })];
  const tiles = data.pictures[image].tiles.slice(0, isClose ? undefined : 1);
  return tiles
    .filter(([, x, y, width, height]) => meet([x, y, x + width, y + height], view.box))
    .map(([href, x, y, width, height]) => svg("image", { href, x, y, width, height, preserveAspectRatio: "none" }));
}

// An error always has the colour of its kind, and is filled if it is among the `chosen`.
function styleOf(verdict, chosen) {
  const layer = verdict.kind === MISSED ? "truth" : "prediction";
  if (isError(verdict)) return `${layer} error kind-${verdict.kind}${chosen.has(verdict) ? " chosen" : ""}`;
  return verdict.kind === IGNORED ? `${layer} ignored` : layer;
}

// Returns the objects that get a caption, with the errors first. A right detection's caption also serves its label.
// An object that only reaches into the view gets none, since the caption would seem to belong to nothing.
function captioned(shown, chosen, view) {
  const isInView = ([x, y]) => meet([x, y, x, y], view.box);
  const matched = new Set(shown.filter(({ kind }) => kind === RIGHT).map(({ label }) => label));
  const rank = (verdict) => chosen.has(verdict) + isError(verdict);
  return shown
    .filter(({ kind, label, box }) => kind !== IGNORED && !(kind === MISSED && matched.has(label)) && isInView(closeUpOf(box)))
    .sort((a, b) => rank(b) - rank(a));
}

// Returns [text, box in the frame] for each place of a caption: above or below its object, or the name alone inside it.
function placesOf({ kind, classId, score, box }, view, frame) {
  const [x1, y1, x2, y2] = box.map((value, at) => (value - view.box[at % 2]) * view.scale);
  const name = `\u2068${data.classes[classId]}\u2069`;
  const full = kind === MISSED ? name : `\u2066${name} ${fixed(score, 2)}\u2069`;
  const [height, widthOf] = [CAPTION_SIZE + 3, (text) => ruler.measureText(text).width + 4];
  const inside = widthOf(name) <= x2 - x1 ? [[name, (y1 + y2 - height) / 2]] : [];
  return [[full, y1 - height], [full, y2], ...inside].map(([text, top]) => {
    const width = widthOf(text);
    const [x, y] = [clamp((x1 + x2 - width) / 2, frame.width - width), clamp(top, frame.height - height)];
    return [text, [x, y, x + width, y + height]];
  });
}

// A caption that would cover another, or crowd the view, is left out until the user zooms in.
function captions(shown, chosen, view, frame) {
  const [taken, texts] = [[], []];
  let room = MOST_CAPTIONED * frame.width * frame.height;
  for (const verdict of captioned(shown, chosen, view)) {
    const [text, box] = placesOf(verdict, view, frame).find(([, place]) => !taken.some((other) => meet(place, other))) ?? [];
    if (!box) continue;
    const style = verdict.kind === RIGHT ? "right" : styleOf(verdict, chosen);
    taken.push(box);
    texts.push(svg("text", { class: style, x: box[0] + 2, y: box[3] - 4, "font-size": CAPTION_SIZE }, text));
    if ((room -= (box[2] - box[0]) * (box[3] - box[1])) < 0) break;
  }
  return texts;
}

function drawing(image, frame, chosen, square) {
  const view = viewOf(image, frame, square);
  const picture = data.pictures[image];
  const isDrawn = (verdict) => (picture ? verdict.kind === MISSED || isKept(verdict) : verdict.box && isError(verdict));
  const shown = verdictsOf.get(image).filter((verdict) => isDrawn(verdict) && meet(verdict.box, view.box));
  // All shapes of one style share a path, so that a crowded image has no more elements than any other.
  const styles = [["truth ignored", picture?.crowds ?? []], ...grouped(shown, (verdict) => styleOf(verdict, chosen))];
  const paths = styles
    .sort(([a], [b]) => a.includes("error") - b.includes("error"))
    .map(([style, shapes]) => svg("path", { class: style, d: shapes.map(outlineOf).join("") }));
  const transform = `scale(${view.scale}) translate(${-view.box[0]} ${-view.box[1]})`;
  return [svg("g", { transform }, backdrop(image, view, Boolean(square)), paths), ...captions(shown, chosen, view, frame)];
}

// Returns a picture that fills in the `chosen` errors and zooms to `square`. It is drawn whenever it gets a new size.
function overlay(image, chosen, square = null) {
  const element = svg("svg", { class: "overlay", role: "img", "aria-label": imageName(image) });
  const draw = ([{ contentRect: frame }]) => frame.height && element.replaceChildren(...drawing(image, frame, new Set(chosen), square));
  new ResizeObserver(draw).observe(element);
  return element;
}
