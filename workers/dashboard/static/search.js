// A page's heading, with the box that narrows what it shows.

import { h, note } from "./dom.js";
import { count } from "./format.js";
import { adjust, place } from "./place.js";

export function heading(title, searched, ...extras) {
  const box = h("input", { type: "search", "aria-label": `Search ${title}`, placeholder: `Search by ${searched}` });
  box.value = place().search ?? "";
  box.addEventListener("input", () => adjust({ search: box.value }));
  return h(".heading", {}, h("h1", {}, title), extras, box);
}

export const rest = (shown, total) =>
  total > shown && note(`${count(total - shown)} more are not shown. Search to narrow the list.`);
