// A live list stands still while someone is pointing at a row or stepping through it.

const HOLD_MS = 2500;

export class Hold {
  #until = 0;

  constructor(list) {
    for (const type of ["pointermove", "pointerdown", "keydown"]) {
      list.addEventListener(type, () => (this.#until = performance.now() + HOLD_MS));
    }
  }

  get active() {
    return performance.now() < this.#until;
  }

  release() {
    this.#until = 0;
  }
}
