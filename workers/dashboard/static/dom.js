// Building the page. Text only ever becomes text nodes, so nothing that a user wrote is read as markup.

const CONTROLS = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

/** The text with its control characters spelt out, as the terminal commands do. */
export function inert(text) {
  return String(text).replace(CONTROLS, (control) => {
    const code = control.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

const isShown = (value) => value !== null && value !== undefined && value !== false && value !== "";
const nodesOf = (children) =>
  children
    .flat(Infinity)
    .filter(isShown)
    .map((child) => (child instanceof Node ? child : inert(child)));

/** `h("a.pill", {href}, "text")`: an element, its classes, attributes and children. `style` is an object. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const { style = {}, ...plain } = attributes;
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(plain)) if (isShown(value)) element.setAttribute(name, inert(value));
  element.append(...nodesOf(children));
  return element;
}

/** Replace an element's children, unless they are the same. The focus stays on the link that had it. */
export function fill(parent, ...children) {
  const fresh = h("", {}, children);
  if (fresh.innerHTML === parent.innerHTML) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.getAttribute("href");
  const scrolled = parent.querySelector(".scrolls")?.scrollLeft;
  parent.replaceChildren(...fresh.childNodes);
  if (scrolled) parent.querySelector(".scrolls")?.scrollTo(scrolled, 0);
  if (focused) parent.querySelector(`[href="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

export const pill = (state) => h(`span.pill.${state}`, {}, state);
export const note = (text) => h("p.note", {}, text);

/** A header is its text, with `.wide` after it for a column that a phone leaves out. */
export function table(headers, rows) {
  const columns = headers.map((header) => header.split("."));
  const head = h(
    "tr",
    {},
    columns.map(([text, kind = ""]) => h(`th.${kind}`, { scope: "col" }, text)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      {},
      row.map((cell, at) => h(`td.${columns[at][1] ?? ""}`, {}, cell)),
    ),
  );
  return h(".scrolls", {}, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

/** A bar of `[class, amount]` parts, out of a whole. The figures stand beside it, so it is only for the eye. */
export function meter(whole, parts) {
  const part = ([kind, amount]) => h(`span.${kind}`, { style: { width: `${(100 * amount) / whole}%` } });
  return h(".meter", { "aria-hidden": "true" }, parts.filter(([, amount]) => amount > 0).map(part));
}

export const legend = (...items) =>
  h(
    ".legend",
    {},
    items.map(([kind, text]) => h("span", {}, h(`i.${kind}`), text)),
  );
