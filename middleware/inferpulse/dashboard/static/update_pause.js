// Pauses a live list's updates while someone is pointing at a row or stepping through it.

const PAUSE_MS = 2500;

export class UpdatePause {
  #until = 0;

  constructor(list) {
    for (const type of ["pointermove", "pointerdown", "keydown"]) {
      list.addEventListener(type, () => (this.#until = performance.now() + PAUSE_MS));
    }
  }

  get active() {
    return performance.now() < this.#until;
  }

  release() {
    this.#until = 0;
  }
}
