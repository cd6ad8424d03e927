// Where the reader is. It is all in the address, as `#PAGE?at=…&search=…`, so any view can be linked to.

export function place() {
  const [page, query] = location.hash.slice(1).split("?");
  return { ...Object.fromEntries(new URLSearchParams(query)), page: page || "queues" };
}

/** The parameters that have a value, as they are written in an address. */
export const encoded = (query) =>
  String(new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== "")));

/** The address of a page, at the moment that is shown. */
export function link(page, query = {}) {
  const parameters = encoded({ at: place().at, ...query });
  return `#${page}${parameters && "?"}${parameters}`;
}

/** The present address, with some changes. */
export function linkHere(changes) {
  const { page, ...query } = place();
  return link(page, { ...query, ...changes });
}

let lastMove = {};

/** Change part of the address. The moves of one `gesture`, such as a drag or a typed word, are one step of Back. */
export function go(changes, gesture) {
  const goesOn = gesture && gesture === lastMove.gesture && location.hash === lastMove.hash;
  location[goesOn ? "replace" : "assign"](linkHere(changes));
  lastMove = { gesture, hash: location.hash };
}

export function endGesture() {
  lastMove = {};
}

/** How an address names a time. */
export const atTime = (seconds) => `@${Number(seconds.toFixed(3))}`;
