// A browser opens six connections to a host, for all its tabs together, and an event stream takes
// one for good. So only the tab that was used last holds a stream, and the others poll.

export class StreamTurn {
  #isOurs = false;
  #channel = new BroadcastChannel("inferpulse-stream");

  // `onChange` is called when this tab gains or loses the turn.
  constructor(onChange) {
    const set = (isOurs) => {
      if (isOurs === this.#isOurs) return;
      this.#isOurs = isOurs;
      if (isOurs) this.#channel.postMessage("taken");
      onChange();
    };
    this.#channel.onmessage = () => set(false);
    addEventListener("focus", () => set(true));
    set(true);
  }

  get isOurs() {
    return this.#isOurs;
  }
}
