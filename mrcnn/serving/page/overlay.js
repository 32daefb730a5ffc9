// The masks, boxes, keypoints and captions that lie over the photo.

const MOST_CAPTIONS = 15, LEAST_KEYPOINT_SCORE = 0.3;
const LEAST_CANVAS_SIDE = 1280;  // The masks are as fine as the preview, for those who zoom in on a phone.
const LINE_WIDTH = 1.5, KEYPOINT_SIDE = 6;  // These are in CSS pixels, whatever the picture's size.

// In COCO's text, a character holds five bits of a signed number, and a sixth if more follow.
// From the fourth on, a number is the difference from the run before the last.
function runLengths(text) {
  const runs = [];
  let value = 0, unit = 1;
  for (const character of text) {
    const bits = character.charCodeAt(0) - 48;
    value += bits % 32 * unit;
    unit *= 32;
    if (bits >= 32) continue;
    runs.push(value - (bits >= 16 ? unit : 0) + (runs.length > 2 ? runs.at(-2) : 0));
    [value, unit] = [0, 1];
  }
  return runs;
}

// The runs go down the columns, and every second one is inside the object.
function maskPath({size: [height], counts}) {
  const path = new Path2D();
  let end = 0;
  runLengths(counts).forEach((length, index) => {
    let start = end;
    end += length;
    while (index % 2 && start < end) {
      const row = start % height, rows = Math.min(end - start, height - row);
      path.rect((start - row) / height, row, 1, rows);
      start += rows;
    }
  });
  return path;
}

// Draws `objects`, whose coordinates refer to an image of `width` by `height` pixels.
function drawOverlay({width, height}, objects) {
  const canvas = element("masks"), frame = canvas.getBoundingClientRect(), zoom = frame.width / width;
  const scale = Math.max(LEAST_CANVAS_SIDE / Math.max(width, height), zoom * devicePixelRatio);
  [canvas.width, canvas.height] = [width, height].map(side => Math.ceil(side * scale));
  const pen = canvas.getContext("2d");
  pen.scale(canvas.width / width, canvas.height / height);
  for (const object of objects.toReversed()) drawObject(pen, object, zoom);
  placeCaptions(objects.length <= MOST_CAPTIONS ? objects : [], frame, zoom);
}

// `zoom` is the number of CSS pixels for each pixel of the image.
function drawObject(pen, object, zoom) {
  const [x1, y1, x2, y2] = object.box, side = KEYPOINT_SIDE / zoom;
  pen.fillStyle = pen.strokeStyle = object.colour;
  pen.globalAlpha = 0.5;
  if (object.path) pen.fill(object.path);
  pen.globalAlpha = 1;
  pen.lineWidth = LINE_WIDTH / zoom;
  pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
  object.keypoints?.forEach(([x, y, present], index) => {
    if (!present || (!object.keypoint_visibility && object.keypoint_scores[index] < LEAST_KEYPOINT_SCORE)) return;
    pen.fillRect(x - side / 2, y - side / 2, side, side);
  });
}

// Captions are HTML, so that they do not shrink with the picture. Each takes the corner of its box where it hides least
// of the objects. A caption is left out if those of more confident objects are in the way at every corner.
function placeCaptions(objects, frame, zoom) {
  const boxes = objects.map(({box: [x1, y1, x2, y2]}) => new DOMRect(...[x1, y1, x2 - x1, y2 - y1].map(x => x * zoom)));
  const taken = [];
  element("captions").replaceChildren();
  objects.forEach((object, index) => {
    const caption = element("captions").appendChild(captionFor(object));
    const [place] = placesAround(boxes[index], caption.getBoundingClientRect(), frame)
      .filter(each => !areaHidden(each, taken))
      .sort((a, b) => areaHidden(a, boxes) - areaHidden(b, boxes));
    if (!place) return caption.remove();
    taken.push(place);
    Object.assign(caption.style, {left: `${place.left}px`, top: `${place.top}px`});
  });
}

function captionFor(object) {
  const caption = document.createElement("span"), name = document.createElement("bdi");
  name.textContent = object.class;
  caption.append(name, ` ${object.score_text}`);
  caption.style.setProperty("--colour", object.colour);
  return caption;
}

// Returns the places above and below each end of `box`, moved into the frame where they would stick out.
function placesAround(box, {width, height}, frame) {
  const within = (value, most) => Math.max(Math.min(value, most), 0);
  return [box.top - height, box.bottom].flatMap(top => [box.left, box.right - width].map(left =>
    new DOMRect(within(left, frame.width - width), within(top, frame.height - height), width, height)));
}

// The area is in whole pixels, so that a rounding error does not decide between two places.
function areaHidden(place, rectangles) {
  const shared = (other, from, to) => Math.max(Math.min(place[to], other[to]) - Math.max(place[from], other[from]), 0);
  return Math.round(rectangles.reduce((sum, x) => sum + shared(x, "left", "right") * shared(x, "top", "bottom"), 0));
}
