// The node's status with its reasons, and the state of our connection to it.

import { byId, el, setList, setMessage, setText } from "./dom.js";
import { joined, plural, roughDuration, timeOfDay } from "./format.js";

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
  out_of_memory: "Memory ran out, and the process survived.",
  draining: "Readiness fails, so that traffic goes elsewhere:",
  stopped: "Serving has ended.",
};

export function drawStatus({ state, stateError, streamError }) {
  // The last status that we heard must not pass for the current one.
  const status = stateError ? "unknown" : (state?.node.status ?? "connecting");
  setText(byId("status"), status);
  byId("status").className = `pill ${TONES[status] ?? ""}`;
  document.title = `${status} · ${location.host} · inferpulse`;
  byId("board").classList.toggle("stale", Boolean(stateError));
  byId("requests").classList.toggle("stale", Boolean(streamError) && !stateError);
  setMessage(byId("trouble"), describeError(state, stateError, streamError));
  if (!state) return;
  const { engine, node } = state;
  const engineName = engine.name && `${engine.name} ${engine.version ?? ""}`.trim();
  setText(
    byId("identity"),
    joined(engine.models.join(", "), engineName, `up ${roughDuration(node.uptime_s)}`),
  );
  setList(
    byId("reasons"),
    node.reasons.map((code) => [code, explain(code, state), TONES[node.status] ?? ""]),
    ([code, text, tone]) => el("li", `banner ${tone}`, el("code", "", code), " ", text),
  );
}

function describeError(state, stateError, streamError) {
  if (stateError) {
    const last = state
      ? ` This is the node as of ${timeOfDay(state.time)}, when it was ${state.node.status}.`
      : "";
    return `${stateError}${last} Retrying.`;
  }
  return (
    streamError &&
    `The event stream is interrupted, so requests and events are not current. ${streamError} Retrying.`
  );
}

function explain(code, { node, in_flight }) {
  const text = REASONS[code] ?? "";
  if (code === "check_failed") return `${text} ${node.failed_checks.join(", ")}.`;
  return code === "draining" ? `${text} ${plural(in_flight, "request")} still in flight.` : text;
}
