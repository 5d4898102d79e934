// The panel that shows one request or one incident.

import { get, getTimeline } from "./api.js";
import { button, byId, el, setText } from "./dom.js";
import { incidentView } from "./incidents.js";
import { timelineView } from "./timeline_view.js";

const REFRESH_MS = 1000;
const SHORTEST_PREFIX = 4;
const HINT = "Pick a request or an incident, or search by id, to see where the time went.";

export class Details {
  // Counts what was opened, so that a late answer cannot replace a newer one.
  #generation = 0;

  constructor(requests, onSelect) {
    Object.assign(this, { requests, onSelect });
    byId("close-details").addEventListener("click", () => {
      this.close();
      byId("rows").focus();
    });
    this.#show("Details", [el("p", "empty", HINT)]);
  }

  close() {
    this.#begin();
    this.#show("Details", [el("p", "empty", HINT)]);
    byId("close-details").hidden = true;
  }

  async openRequest(id) {
    const current = this.#begin();
    try {
      let timeline = await this.#find(id);
      if (!current()) return;
      this.onSelect(timeline.id);
      this.#open("Request", timelineView(timeline));
      while (!timeline.outcome && current()) {
        await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
        timeline = await this.#reread(timeline);
        if (current() && !hasTextSelection()) this.#show("Request", timelineView(timeline));
      }
      if (current()) this.#show("Request", timelineView(timeline));
    } catch (error) {
      if (current()) this.#open("Request", [el("p", "empty", error.message)]);
    }
  }

  async openIncident(id) {
    const current = this.#begin();
    try {
      const incident = await get(`incidents/${encodeURIComponent(id)}`);
      if (current()) this.#openIncident(incident);
    } catch (error) {
      if (current()) this.#open("Incident", [el("p", "empty", error.message)]);
    }
  }

  // Its timelines come from the file, since the process that served them may be gone.
  #openIncident(incident) {
    const openTimeline = (timeline) => {
      const back = button("link", () => this.#openIncident(incident), "← Back to the incident");
      this.#open("Request in an incident", [back, ...timelineView(timeline)]);
      back.focus();
    };
    this.#open("Incident", incidentView(incident, openTimeline));
    byId("details").focus();
  }

  // The page shows only the start of our ids, so that is enough to find one.
  async #find(id) {
    try {
      return await getTimeline(id);
    } catch (error) {
      if (error.status !== 404 || id.length < SHORTEST_PREFIX) throw error;
      const matches = this.requests.all.filter((request) => request.id.startsWith(id));
      if (matches.length > 1)
        throw new Error(`${matches.length} ids start with ${id}. Type more of it.`);
      if (!matches.length) throw error;
      return getTimeline(matches[0].id);
    }
  }

  // An outage is shown elsewhere, and is waited out. A request that is gone is an error.
  async #reread(timeline) {
    try {
      return await getTimeline(timeline.id);
    } catch (error) {
      if (error.status === 404) throw error;
      return timeline;
    }
  }

  #begin() {
    const generation = ++this.#generation;
    this.onSelect(null);
    return () => generation === this.#generation;
  }

  #open(title, nodes) {
    this.#show(title, nodes);
    byId("close-details").hidden = false;
    byId("details-body").scrollTop = 0;
    byId("details").scrollIntoView({ block: "nearest" });
  }

  #show(title, nodes) {
    setText(byId("details-title"), title);
    byId("details-body").replaceChildren(...nodes);
  }
}

// Redrawing the panel would drop the user's text selection.
function hasTextSelection() {
  const selection = getSelection();
  return !selection.isCollapsed && byId("details-body").contains(selection.anchorNode);
}
