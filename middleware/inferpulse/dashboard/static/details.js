// The panel that shows the request or the incident that the address names, and keeps it current.

import { addressOf, view } from "./address.js";
import { describe, get, pause } from "./api.js";
import { byId, el, setMessage, setText, update } from "./dom.js";
import { incidentView } from "./incident_view.js";
import { copy } from "./links.js";
import { ElsewhereError, findAll, findAttempts, findTimeline, getTimeline } from "./lookup.js";
import { PanelFocus } from "./panel_focus.js";
import { outcomeOf } from "./request.js";
import { timelineView } from "./timeline_view.js";

const REFRESH_MS = 1000;
// How many refreshes go by between two looks for another attempt at a request.
const ATTEMPTS_EVERY = 5;
const HINT = "Pick a request or an incident, or search by id, to see where the time went.";

const message = (...children) => [el("p", "empty", ...children)];
const getIncident = (id) => get(`incidents/${encodeURIComponent(id)}`);

export class Details {
  focus = new PanelFocus();
  // Counts what was opened, so that a late answer cannot replace a newer one.
  #generation = 0;
  #elsewhere = null;

  // `onSelect` gets our id of the request that is open, or null.
  constructor(connection, listing, onSelect) {
    Object.assign(this, { connection, listing, onSelect });
    byId("copy-link").addEventListener("click", ({ target }) => copy(addressOf({}), target));
    byId("details-body").addEventListener("click", ({ target }) => {
      if (target.id !== "show-elsewhere") return;
      const { node, id } = this.#elsewhere;
      connection.replicas.switchTo(node, { request: id, incident: "" });
    });
  }

  // `cause` says what made the address change.
  async open(cause = {}) {
    const generation = ++this.#generation;
    const isCurrent = () => generation === this.#generation;
    const { request, incident } = view;
    const title = request ? "Request" : incident ? "Incident" : "Details";
    this.focus.onOpen(cause);
    setText(byId("details-title"), title);
    byId("details-controls").hidden = !request && !incident;
    const placeholder = request || incident ? "Asking the node." : HINT;
    byId("details-body").replaceChildren(...message(placeholder));
    setMessage(byId("details-error"), null);
    if (!request && !incident) return;
    this.onSelect(null);
    const read = request ? this.#requestReader(request, incident) : this.#incidentReader(incident);
    for (let hasShown = false; isCurrent(); await pause(REFRESH_MS)) {
      if (hasShown && document.hidden) continue;
      try {
        const nodes = await read(isCurrent);
        if (!isCurrent()) return;
        if (nodes) update(byId("details-body"), nodes);
        setMessage(byId("details-error"), null);
        if (!hasShown) this.focus.onShown();
        hasShown = true;
      } catch (error) {
        if (!isCurrent()) return;
        if (hasShown) setMessage(byId("details-error"), `This is not current. ${describe(error)}`);
        else update(byId("details-body"), this.#explain(error));
        if (error.status === 404) return;
      }
    }
  }

  // Each reader gives the panel's nodes, or null if nothing can have changed.
  #requestReader(askedFor, incidentId) {
    let [timeline, attempts, reads] = [null, null, 0];
    return async (isCurrent) => {
      const isOver = timeline && (outcomeOf(timeline) || timeline.isRecord);
      const isDue = reads++ % ATTEMPTS_EVERY === 0;
      if (isOver && !isDue) return null;
      if (!timeline) {
        timeline = await this.#find(askedFor, incidentId);
        if (!isCurrent()) return null;
        this.onSelect(timeline.id);
        this.focus.rename(timeline.id);
      } else if (!isOver) timeline = await getTimeline(timeline.id);
      if (isDue) attempts = await findAttempts(timeline, askedFor).catch(() => attempts);
      return timelineView(timeline, attempts);
    };
  }

  // The incident's file has the request's events, which history does not keep.
  async #find(id, incidentId) {
    const incident = incidentId ? await getIncident(incidentId).catch(() => null) : null;
    const saved = incident?.requests.find((one) => one.id === id);
    if (!saved) return findTimeline(id, this.listing.all, this.connection.replicas);
    const found = await getTimeline(id).catch(() => ({ ...saved, isRecord: true }));
    const { events, omitted_events } = found.events.length ? found : saved;
    return { ...found, events, omitted_events };
  }

  // Its file is rewritten as it develops. Requests that outlast that are asked for by id.
  #incidentReader(id) {
    let [incident, revision, requests] = [null, null, []];
    return async () => {
      const { state } = this.connection;
      const listed = `${state.node.id} ${state.incidents.find((one) => one.id === id)?.revision}`;
      const isStale = listed !== revision;
      if (isStale) {
        incident = await getIncident(id);
        requests = incident.requests.map((one) => ({ ...one, isRecord: true }));
      }
      const open = requests.filter((one) => !outcomeOf(one) && (isStale || !one.isRecord));
      if (!isStale && !open.length) return null;
      const found = new Map((await findAll(open.map((one) => one.id))).map((r) => [r.id, r]));
      requests = requests.map((one) => found.get(one.id) ?? { ...one, isRecord: true });
      revision = listed;
      return incidentView(incident, requests);
    };
  }

  #explain(error) {
    if (!(error instanceof ElsewhereError)) return message(describe(error));
    this.#elsewhere = error;
    const button = el("button", "", `Show node ${this.connection.replicas.label(error.node)}`);
    button.id = "show-elsewhere";
    return message(error.message, el("br"), button);
  }
}
