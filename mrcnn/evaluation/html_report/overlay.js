// An image with its labels, its predictions and its errors drawn over it.
const MISSED = data.kinds.indexOf("missed");

// A square around a box, moved into the image as far as it fits.
function around([x1, y1, x2, y2], width, height) {
  const side = Math.min(Math.max(2.2 * Math.max(x2 - x1, y2 - y1), 48), Math.max(width, height));
  const start = (middle, length) => (side > length ? (length - side) / 2 : Math.min(Math.max(middle - side / 2, 0), length - side));
  return [start((x1 + x2) / 2, width), start((y1 + y2) / 2, height), side, side];
}

function outlineOf(error, picture) {
  const shape = error.kind === MISSED ? picture?.labels[error.label] : picture?.found[error.found];
  const [x1, y1, x2, y2] = error.box;
  return shape?.[0] ?? `M${x1} ${y1}H${x2}V${y2}H${x1}Z`;
}

// `errors` are highlighted, and other detections drawn from `minScore`. `focus` is a box to zoom to.
// Captions are sized for a view that is `lines` lines of text high, and left out where they would crowd it.
function overlay(image, errors, minScore, { focus = null, lines = 0 } = {}) {
  const [name, width, height] = data.images[image];
  const picture = data.pictures[image];
  const view = focus ? around(focus, width, height) : [0, 0, width, height];
  // All shapes of one style share a path, so that a crowded image has no more elements than any other.
  const joined = (shapes, style = "") => svg("path", { class: style, d: shapes.map(([path]) => path).join("") });
  const [labels, found] = [picture?.labels ?? [], picture?.found ?? []];
  const [missedLabels, falseDetections] = [true, false].map(
    (isMissed) => new Set(errors.filter((x) => (x.kind === MISSED) === isMissed).map((x) => (isMissed ? x.label : x.found))),
  );
  const truth = svg(
    "g",
    { class: "truth" },
    joined(labels.filter(([, isIgnored], at) => !isIgnored && !missedLabels.has(at))),
    joined(labels.filter(([, isIgnored]) => isIgnored), "ignored"),
  );
  const prediction = svg("g", { class: "prediction" }, joined(found.filter(([, score], at) => score >= minScore && !falseDetections.has(at))));
  const layerOf = (kind) => (kind === MISSED ? truth : prediction);
  data.kinds.forEach((_, kind) => {
    const shapes = errors.filter((error) => error.kind === kind).map((error) => [outlineOf(error, picture)]);
    if (shapes.length) layerOf(kind).append(joined(shapes, `error kind-${kind}`));
  });
  const size = Math.max(view[3], 0.75 * view[2]) / lines;
  for (const { kind, box, classId, score } of errors.length <= (lines / 11) ** 2 ? errors : []) {
    const isRight = box[0] > view[0] + 0.6 * view[2];
    const place = { x: isRight ? box[2] : box[0], y: Math.max(box[1] - size / 3, view[1] + size), "text-anchor": isRight ? "end" : "start" };
    const text = `\u2066\u2068${data.classes[classId]}\u2069${kind === MISSED ? "" : ` ${fixed(score, 2)}`}\u2069`;
    layerOf(kind).append(svg("text", { ...place, class: `kind-${kind}`, "font-size": size, "stroke-width": size / 5 }, text));
  }
  const photo = picture ? svg("image", { href: picture.address, width, height, preserveAspectRatio: "none" }) : svg("rect", { width, height });
  return svg("svg", { class: "overlay", viewBox: view.join(" "), role: "img", "aria-label": name }, photo, truth, prediction);
}
