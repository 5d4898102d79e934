// Drain, after a confirmation, and resume.

import { OtherNodeError, call, describe } from "./api.js";
import { byId, setMessage, setText } from "./dom.js";

// Drain takes the place of Resume, where the second half of a double click would hit it.
const SETTLE_MS = 600;

export class DrainControls {
  #dialog = byId("drain-dialog");
  // The run that the dialog asks about. Another may have taken its place by the time of the answer.
  #nodeId = null;
  #isSending = false;

  constructor(connection) {
    this.connection = connection;
    const onClick = (id, act) => {
      byId(id).addEventListener("click", ({ detail, currentTarget }) => {
        const isSettling = currentTarget.getAttribute("aria-disabled") === "true";
        if (detail <= 1 && !isSettling && !this.#isSending) act();
      });
      // The focus moves from one to the next, and an Enter that is held would press them all.
      byId(id).addEventListener("keydown", (event) => {
        if (event.repeat && event.key === "Enter") event.preventDefault();
      });
    };
    onClick("drain", () => this.#ask());
    onClick("drain-confirm", () => this.#send("POST", this.#nodeId, "drain-error"));
    onClick("resume", () => this.#send("DELETE", connection.state.node.id, "resume-error"));
    byId("drain-cancel").addEventListener("click", () => this.#dialog.close());
    this.#dialog.addEventListener("close", () => this.#focusButton());
  }

  draw() {
    const { state, error } = this.connection;
    const isDraining = state?.node.reasons.includes("draining") ?? false;
    const buttons = [byId("drain"), byId("resume")];
    const hadFocus = buttons.includes(document.activeElement);
    // A server that was told to stop can do neither, and nor can an engine that is watched alone.
    const cannot = state?.node.stopping || state?.engine?.front_end === "unseen";
    const shown = cannot ? null : buttons[Number(isDraining)];
    if (shown === byId("drain") && shown.hidden) {
      shown.setAttribute("aria-disabled", "true");
      setTimeout(() => shown.removeAttribute("aria-disabled"), SETTLE_MS);
    }
    for (const button of buttons) {
      button.hidden = button !== shown;
      button.disabled = !state || Boolean(error);
    }
    if (hadFocus) shown?.focus({ preventScroll: true });
    if (shown !== byId("resume")) setMessage(byId("resume-error"), null);
  }

  #ask() {
    const { replicas } = this.connection;
    this.#nodeId = replicas.shown.id;
    setText(byId("drain-title"), `Drain node ${replicas.label(replicas.shown)}?`);
    byId("drain-balanced").hidden = !replicas.others.length;
    setMessage(byId("drain-error"), null);
    this.#dialog.showModal();
  }

  async #send(method, node, errorId) {
    this.#isSending = true;
    try {
      await call(method, "drain", { node });
      setMessage(byId(errorId), null);
      this.#dialog.close();
    } catch (error) {
      const untouched = error instanceof OtherNodeError ? " Nothing was changed." : "";
      setMessage(byId(errorId), describe(error) + untouched);
    } finally {
      this.#isSending = false;
    }
    await this.connection.refresh();
  }

  // The browser would return the focus to Drain, which may be hidden by now.
  #focusButton() {
    const { activeElement, body } = document;
    if (activeElement === body || this.#dialog.contains(activeElement))
      byId(byId("drain").hidden ? "resume" : "drain").focus();
  }
}
