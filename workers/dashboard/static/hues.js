// A colour for each queue or user, which it keeps whatever else is shown.

const HUES = 8;

class Palette {
  #given = new Map();

  /** The class of a name's colour. That follows from the name, unless another name has taken it. */
  of(name) {
    if (!this.#given.has(name)) {
      const own = [...String(name)].reduce((hash, letter) => (hash * 31 + letter.codePointAt(0)) % 1_000_003, 0);
      const taken = new Set(this.#given.values());
      const tries = Array.from({ length: HUES }, (_, step) => (own + step) % HUES);
      this.#given.set(name, tries.find((hue) => !taken.has(hue)) ?? tries[0]);
    }
    return `hue${this.#given.get(name)}`;
  }
}

export const hues = { queue: new Palette(), user: new Palette() };
