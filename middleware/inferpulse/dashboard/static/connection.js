// Keeps the page in step with the node: the state once a second, and the events.

import { describe, pause } from "./api.js";
import { EventReader } from "./event_reader.js";
import { Replicas } from "./replicas.js";

const POLL_MS = 1000;
// Looking for our node takes many calls while only others answer.
const SEARCH_MS = 3000;
// A connection that dies silently gives no error, so an answer this late is itself the warning.
const LATE_MS = 3000;

export class Connection {
  state = null;
  replicas = new Replicas();
  // When the state came, by this computer's clock.
  heardAt = null;
  // Why the state is not current, or null if it is.
  error = null;
  #now = 0;
  #asked = 0;
  #answered = 0;

  // `listener` has onState and onChange, and what `EventReader` needs.
  constructor(listener) {
    this.listener = listener;
    this.events = new EventReader(listener);
  }

  async run() {
    for (;;) {
      await this.refresh();
      await pause(this.replicas.answering.length ? SEARCH_MS : POLL_MS);
    }
  }

  // The node's time, whatever this computer's clock says. It stops while disconnected.
  now() {
    if (this.state && this.events.following && !this.error) {
      const sinceState = Math.min(Math.max(Date.now() - this.heardAt, 0), 2 * POLL_MS);
      this.#now = this.state.time + sinceState / 1000;
    }
    return this.#now;
  }

  async refresh() {
    const number = ++this.#asked;
    const late = setTimeout(() => {
      if (!this.state || number < this.#answered) return;
      this.error ??= "The node is not answering.";
      this.listener.onChange();
    }, LATE_MS);
    try {
      const state = await this.replicas.readState();
      if (number > this.#answered) this.#accept(state, number);
    } catch (error) {
      if (number > this.#answered) this.error = describe(error);
    }
    clearTimeout(late);
    this.listener.onChange();
  }

  #accept(state, number) {
    const before = this.state;
    this.state = state;
    this.heardAt = Date.now();
    this.#answered = number;
    this.error = null;
    if (!before) this.events.run();
    else if (before.node.id !== state.node.id) this.events.restart();
    this.listener.onState(state);
  }
}
