// Where the reader is. It is all in the address, as `#PAGE?at=SEQ&search=…`, so any view can be linked to.

export function place() {
  const [page, query] = location.hash.slice(1).split("?");
  return { ...Object.fromEntries(new URLSearchParams(query)), page: page || "queues" };
}

/** The address of a page, at the moment that the slider shows. */
export function link(page, query = {}) {
  const given = Object.entries({ at: place().at, ...query }).filter(([, value]) => value);
  return `#${page}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

/** Change part of the address, and stay on the page. */
export function adjust(changes) {
  const { page, ...query } = place();
  location.replace(link(page, { ...query, ...changes }));
}

const token = new URLSearchParams(location.search).get("token");

export async function ask(question, query = {}) {
  const headers = { Authorization: `Bearer ${token}` };
  const response = await fetch(`api/${question}?${new URLSearchParams(query)}`, { headers }).catch(() => {
    throw new Error("The dashboard's server doesn't answer.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
