// The keys that work anywhere on the page, and the search field.

import { go, view } from "./address.js";
import { byId } from "./dom.js";
import { toIncident, toRequest } from "./links.js";

const INCIDENT_ID = /^\d{8}T\d{6}Z-\w+$/;

// `closeLast` closes what the details opened last.
export function setUpKeys(closeLast) {
  const search = byId("search-id");
  byId("search").addEventListener("submit", (event) => {
    event.preventDefault();
    const id = search.value.trim();
    const to = INCIDENT_ID.test(id) ? toIncident : toRequest;
    if (id) go(to(id), { cause: { opener: search } });
  });
  addEventListener("keydown", (event) => {
    // A dialog has the keys while it is open, and a key that is held closes only one thing.
    if (document.querySelector("dialog[open]") || event.repeat || event.isComposing) return;
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const field = event.target.closest("input");
    if (event.key === "/" && !field) {
      event.preventDefault();
      search.focus();
      search.select();
    } else if (event.key === "Escape") {
      event.preventDefault();
      const hasText = field?.type === "search" && field.value;
      if ((view.request || view.incident) && (!hasText || field === search)) closeLast();
      else if (hasText) clear(field);
    }
  });
}

// Only some browsers do this by themselves.
function clear(field) {
  field.value = "";
  field.dispatchEvent(new Event("input"));
}
