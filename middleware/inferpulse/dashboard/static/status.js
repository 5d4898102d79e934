// Which node this is, its status with the reasons, and the state of our connection to it.

import { byId, el, setList, setMessage, setOptions, setText } from "./dom.js";
import { joined, plural, roughDuration, shortTime, words } from "./format.js";
import { isEarlier } from "./incidents.js";
import { link, toIncident } from "./links.js";
import { recall, remember } from "./storage.js";

const TONES = {
  accepting: "good",
  degraded: "warn",
  draining: "warn",
  unavailable: "bad",
  stopped: "bad",
};
const REASONS = {
  starting: "A readiness check has not answered yet.",
  engine_dead: "The engine died. New requests are refused until the server is restarted.",
  device_context_lost:
    "The process can no longer use its GPU. New requests are refused until it is restarted.",
  device_lost: "A GPU fell off the bus. New requests are refused.",
  device_needs_reset: "A GPU needs a reset. New requests are refused.",
  engine_stalled: "The engine has work and is taking no steps.",
  engine_asleep: "The engine is asleep or paused.",
  check_failed: "A readiness check fails:",
  streams_stalled: "No open stream is advancing.",
  failure_streak: "Requests are failing one after another.",
  device_degraded: "The driver reports a lesser fault on a GPU, or gives no readings of it.",
  out_of_memory: "Memory ran out in the last minute.",
  draining: "Readiness fails, so that traffic goes elsewhere:",
  stopped: "Serving has ended.",
};
const INCIDENTS_SHOWN = 2;

export class Status {
  #dismissed = new Set(JSON.parse(recall("dismissed")));

  constructor(connection) {
    this.connection = connection;
    const { replicas } = connection;
    const show = (id) => replicas.switchTo(replicas.others.find((node) => node.id === id));
    byId("node-menu").addEventListener("change", ({ target }) => show(target.value));
    addEventListener("click", ({ target: { dataset } }) => {
      if (dataset.node) show(dataset.node);
      if (!dataset.dismiss) return;
      this.#dismissed.add(dataset.dismiss);
      remember("dismissed", JSON.stringify([...this.#dismissed]));
      byId("board").focus({ preventScroll: true });
      this.draw();
    });
  }

  draw() {
    const { state, error, events, replicas } = this.connection;
    // The last status that we heard must not pass for the current one.
    const status = error ? "unknown" : (state?.node.status ?? "connecting");
    const name = state ? replicas.label(replicas.shown) : location.host;
    setText(byId("status"), status);
    byId("status").className = `pill ${TONES[status] ?? ""}`;
    document.title = `${status} · ${name} · inferpulse`;
    byId("board").classList.toggle("stale", Boolean(error));
    for (const id of ["requests", "events"])
      byId(id).classList.toggle("stale", Boolean(events.error) && !error);
    this.#drawTrouble(name);
    if (!state) return;
    this.#drawNode(name);
    const { engine, node } = state;
    const engineName = engine.name && `${engine.name} ${engine.version ?? ""}`.trim();
    setText(
      byId("identity"),
      joined(engine.models.join(", "), engineName, `up ${roughDuration(node.uptime_s)}`),
    );
    const asOf = error ? `As of ${shortTime(state.time)}: ` : "";
    setList(
      byId("reasons"),
      node.reasons.map((code) => [code, asOf + explain(code, state), TONES[node.status] ?? ""]),
      ([code, text, tone]) => el("li", `banner ${tone}`, el("code", "", code), " ", text),
    );
    const changes = this.#changes(name).filter(({ key }) => !this.#dismissed.has(key));
    setList(byId("changes"), changes, changeBanner);
  }

  #drawNode(name) {
    const { replicas } = this.connection;
    const nodes = [replicas.shown, ...replicas.others];
    const choices = nodes.map((node) => [node.id, replicas.label(node)]);
    choices.sort((a, b) => a[1].localeCompare(b[1]));
    setOptions(byId("node-menu"), choices, replicas.shown.id);
    byId("node-menu").hidden = nodes.length < 2;
    setMessage(byId("node-name"), nodes.length < 2 ? name : null);
    byId("node-name").title = `Node ${name}, run ${replicas.shown.id}`;
  }

  // The age is apart from the alert, or a screen reader would repeat that every second.
  #drawTrouble(name) {
    const { state, error, events, replicas, heardAt } = this.connection;
    const others = replicas.answering.map((node) => [node.id, replicas.label(node)]);
    const lead = others.length
      ? `This address now leads to node ${others.map(([, label]) => label).join(", ")}.`
      : error;
    const last =
      state &&
      `This is node ${name} as of ${shortTime(state.time)}, when it was ${state.node.status}.`;
    const interrupted = "The event stream is interrupted, so requests and events are not current.";
    const parts = error ? [lead, last] : [interrupted, events.error];
    const since = error ? heardAt : events.heardAt;
    const age = since && roughDuration(Math.max(Date.now() - since, 0) / 1000);
    const isTroubled = Boolean(error || events.error);
    byId("trouble").hidden = !isTroubled;
    setText(byId("trouble-text"), isTroubled ? parts.filter(Boolean).join(" ") : "");
    setText(byId("trouble-age"), `${age ? `The data is ${age} old. ` : ""}Retrying.`);
    setList(byId("trouble-nodes"), others, ([id, label]) => {
      const button = el("button", "", `Show node ${label}`);
      button.dataset.node = id;
      return button;
    });
  }

  // What a reader who was away must be told.
  #changes(name) {
    const { state, replicas } = this.connection;
    const { missing, others, restartedAt } = replicas;
    // The node gives this warning if the run before it had an incident.
    const earlier = state.incidents.filter(
      (entry) => "previous_incident" in state.node.warnings && isEarlier(entry, state),
    );
    const before = earlier
      .filter((entry) => entry.node_id === earlier[0].node_id)
      .slice(0, INCIDENTS_SHOWN)
      .reverse();
    const when = shortTime(replicas.shown.startedAt);
    return [
      missing && {
        key: `missing ${missing}`,
        text: `Node ${missing} does not answer at this address. This is node ${name}.`,
      },
      others.length && {
        key: "replicas",
        tone: "muted",
        text: `Other nodes answer at this address too. The page stays with node ${name}.`,
      },
      (restartedAt !== null || before.length) && {
        key: `restart ${state.node.id}`,
        text: `Node ${name} restarted at ${when}.${before.length ? " Before that:" : ""}`,
        incidents: before,
      },
    ].filter(Boolean);
  }
}

function changeBanner({ key, text, tone = "warn", incidents = [] }) {
  const dismiss = el("button", "link", "Dismiss");
  dismiss.dataset.dismiss = key;
  const before = incidents.map(({ id, time, cause, summary }) =>
    el("p", "", link(toIncident(id), "", `${words(cause)} at ${shortTime(time)}`), `: ${summary}`),
  );
  return el("li", `banner ${tone}`, el("div", "", el("p", "", text), ...before), dismiss);
}

function explain(code, { node, in_flight }) {
  const text = REASONS[code] ?? "";
  if (code === "check_failed") return `${text} ${node.failed_checks.join(", ")}.`;
  if (code !== "draining") return text;
  const stopping = node.stopping ? " The server was told to stop, and cannot resume." : "";
  return `${text} ${plural(in_flight, "request")} still in flight.${stopping}`;
}
