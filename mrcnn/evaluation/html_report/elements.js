// Building elements, lists and tables. Names from the data only ever become text nodes.
const data = JSON.parse(document.getElementById("data").textContent);
const one = (selector) => document.querySelector(selector);
const all = (selector) => [...document.querySelectorAll(selector)];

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

// A name is isolated, so that a right-to-left one does not reorder its neighbours.
const named = (text) => html("bdi", {}, text);
const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const kindKey = (kind) => html("i", { class: `key kind-${kind}` });

// Python prints an exact tie, such as 0.0625, with an even last digit. `toFixed` alone would round it up.
function fixed(value, digits = 3) {
  if (value === null) return "–";
  const isTie = Math.abs(value * 2 ** (digits + 1)) % 2 === 1;
  return (isTie ? (2 * Math.round((value * 10 ** digits) / 2)) / 10 ** digits : value).toFixed(digits);
}

const interval = (ends) => (ends ? `${fixed(ends[0])} to ${fixed(ends[1])}` : fixed(null));

// A name in full, with a button that copies it.
function copyable(text) {
  const name = named(text);
  const copy = ({ currentTarget: button }) => {
    getSelection().selectAllChildren(name);
    // Unlike `navigator.clipboard`, this also works on a page that is served over plain HTTP.
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
  const reset = ({ currentTarget: button }) => (button.textContent = "Copy");
  return html("span", { class: "name" }, name, html("button", { type: "button", title: `Copy ${text}`, click: copy, blur: reset }, "Copy"));
}

// Returns a function that shows a list in `section`, `size` items at a time, so that a long list adds no elements.
// The buttons are never replaced or disabled, because either would take the keyboard's focus from them.
function pagedList(section, size, render) {
  let [items, start] = [[], 0];
  const exists = (index) => index >= 0 && index < items.length;
  const turns = [-size, size].map((step) => {
    const click = () => exists(start + step) && show(items, start + step);
    return [step, html("button", { type: "button", click }, step < 0 ? "Previous" : "Next")];
  });
  const range = html("span", { role: "status" });
  section.querySelector(".pager").append(...turns.map(([, button]) => button), range);

  function show(newItems, first = 0) {
    [items, start] = [newItems, first - (first % size)];
    const page = items.slice(start, start + size);
    for (const [step, button] of turns) {
      button.hidden = items.length <= size;
      button.setAttribute("aria-disabled", !exists(start + step));
    }
    range.textContent = items.length ? `${whole(start + 1)}–${whole(start + page.length)} of ${whole(items.length)}` : "None.";
    section.querySelector(".items").replaceChildren(...page.map((item, at) => render(item, start + at)));
  }
  return show;
}

// Returns a function that shows rows, and a last row of totals, in a table whose headings sort it.
// `columns` are [heading, a function from a number or an interval to its text]. A column of text has no function.
function sortedTable(section, columns) {
  let [rows, sortedBy, direction] = [[], null, 1];
  const [body, foot] = [html("tbody"), html("tfoot")];
  const style = (column) => ({ class: columns[column][1] ? "number" : "text" });
  const line = (row) => html("tr", {}, row.map((value, at) => html("td", style(at), (columns[at][1] ?? named)(value))));
  const heads = columns.map(([name], at) => html("th", style(at), html("button", { type: "button", click: () => sort(at) }, name)));
  section.append(html("div", { class: "scrolling" }, html("table", {}, html("thead", {}, html("tr", {}, heads)), body, foot)));

  function inOrder({ [sortedBy]: a }, { [sortedBy]: b }) {
    if (a === null || b === null) return (a === null) - (b === null);
    if (typeof a === "string") return direction * a.localeCompare(b, "en", { numeric: true });
    return direction * (Array.isArray(a) ? a[0] - b[0] : a - b);
  }

  function sort(column) {
    [sortedBy, direction] = [column, column === sortedBy ? -direction : 1];
    for (const head of heads) head.removeAttribute("aria-sort");
    heads[column].setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    show(rows);
  }

  function show(newRows, totals = null) {
    rows = newRows;
    body.replaceChildren(...(sortedBy === null ? rows : [...rows].sort(inOrder)).map(line));
    if (totals) foot.replaceChildren(line(totals));
  }
  return show;
}
