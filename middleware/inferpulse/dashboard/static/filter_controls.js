// The menus and fields that narrow the page. Each shows the address, and changes it.

import { go, onNavigate, view } from "./address.js";
import { byId, setMessage, setOptions, setText } from "./dom.js";
import { isoTime, timeRange } from "./filters.js";
import { localTime, zone } from "./format.js";

const TYPING_MS = 200;
const HOUR_S = 3600;
const PRESETS = ["", "15m", "1h", "6h", "24h", "7d", "0"];
const TYPED = ["id", "session"];

export class FilterControls {
  #tenants = new Set();
  #nodes = new Set();

  // `now` gives the node's time.
  constructor(now) {
    this.now = now;
    for (const key of ["tenant", "runs", "show", "order"])
      byId(key).addEventListener("change", () => go({ [key]: byId(key).value }));
    for (const key of TYPED) followTyping(key);
    byId("range").addEventListener("change", ({ target }) => this.#choose(target.value));
    byId("custom-range").addEventListener("submit", (event) => {
      event.preventDefault();
      const read = (id) => byId(id).value && isoTime(new Date(byId(id).value) / 1000);
      go({ since: read("since"), until: read("until") });
    });
    onNavigate(() => this.draw());
  }

  // The names that can be chosen.
  offer(tenants, nodes) {
    this.#tenants = new Set(tenants);
    this.#nodes = new Set(nodes);
    this.#drawMenus();
  }

  draw() {
    for (const key of ["show", "order"]) {
      byId(key).value = view[key];
      if (byId(key).selectedIndex < 0) byId(key).selectedIndex = 0;
    }
    for (const key of TYPED) {
      const field = byId(`${key}-filter`);
      if (field.value.trim() !== view[key]) field.value = view[key];
    }
    const isPreset = !view.until && PRESETS.includes(view.since);
    const range = timeRange(this.now());
    byId("range").value = isPreset ? view.since : "custom";
    byId("custom-range").hidden = isPreset;
    for (const end of ["since", "until"])
      byId(end).value = isPreset || range[end] == null ? "" : localTime(range[end]);
    setText(byId("range-zone"), zone(range.since ?? this.now()));
    setMessage(byId("range-error"), range.error);
    this.#drawMenus();
  }

  #choose(choice) {
    if (choice !== "custom") return go({ since: choice, until: "" });
    const until = Math.ceil(this.now()) + 1;
    const since = timeRange(until).since || until - HOUR_S;
    go({ since: isoTime(since), until: isoTime(until) });
  }

  #drawMenus() {
    drawMenu("tenant", "All tenants", this.#tenants, 1);
    drawMenu("runs", "Runs of all nodes", this.#nodes, 2);
  }
}

function followTyping(key) {
  let typing;
  byId(`${key}-filter`).addEventListener("input", ({ target }) => {
    clearTimeout(typing);
    const changes = { [key]: target.value.trim() };
    typing = setTimeout(() => go(changes, { replace: Boolean(view[key]) }), TYPING_MS);
  });
}

function drawMenu(key, everything, known, fewest) {
  const names = [...new Set([view[key], ...known])].filter(Boolean).sort();
  setOptions(byId(key), [["", everything], ...names.map((name) => [name, name])], view[key]);
  byId(key).hidden = names.length < fewest && !view[key];
}
