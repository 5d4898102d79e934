// Drain, after a confirmation, and resume.

import { call } from "./api.js";
import { byId, setMessage } from "./dom.js";

export function setUpDrain(refresh) {
  const dialog = byId("drain-dialog");

  async function send(method, errorId, next) {
    try {
      await call(method, "drain");
    } catch (error) {
      setMessage(byId(errorId), error.message);
      return;
    }
    setMessage(byId(errorId), null);
    dialog.close();
    await refresh();
    byId(next).focus();
  }

  byId("drain").addEventListener("click", () => {
    setMessage(byId("drain-error"), null);
    dialog.showModal();
  });
  byId("drain-cancel").addEventListener("click", () => dialog.close());
  byId("drain-confirm").addEventListener("click", () => send("POST", "drain-error", "resume"));
  byId("resume").addEventListener("click", () => send("DELETE", "resume-error", "drain"));
}

export function drawDrain({ state, stateError }) {
  const draining = state?.node.reasons.includes("draining") ?? false;
  byId("drain").hidden = draining;
  byId("resume").hidden = !draining;
  byId("drain").disabled = byId("resume").disabled = !state || Boolean(stateError);
  if (!draining) setMessage(byId("resume-error"), null);
}
