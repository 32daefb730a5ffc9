// Building elements. Names from the data only ever become text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const one = (selector) => document.querySelector(selector);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat());
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Isolated, so that a right-to-left name does not reorder its neighbours.
const named = (text) => html("bdi", { title: text }, text);
const fixed = (value, digits = 3) => (value === null ? "–" : value.toFixed(digits));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const kindKey = (kind) => html("i", { class: `key kind-${kind}` });

// Shows `size` of the items at a time in `section`, so that the page's weight does not grow with their number.
function paged(section, items, size, render, start = 0) {
  const end = Math.min(start + size, items.length);
  const turn = (text, to, isPossible) =>
    html("button", { click: () => paged(section, items, size, render, to), ...(isPossible ? {} : { disabled: "" }) }, text);
  const turns = [turn("Previous", start - size, start > 0), turn("Next", end, end < items.length)];
  const range = items.length ? `${start + 1}–${end} of ${items.length.toLocaleString("en")}` : "None.";
  section.querySelector(".pager").replaceChildren(...(items.length > size ? turns : []), html("span", {}, range));
  section.querySelector(".items").replaceChildren(...items.slice(start, end).map((x, at) => render(x, start + at)));
}
