// Keeps the end of the conversation in view, whatever changes size, until the reader scrolls up.

import { byId } from "./dom.js";

const NEAR_END = 32;
const scroller = byId("scroller");
let [isFollowing, lastTop] = [true, 0];

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

export function setUpScrolling() {
  scroller.addEventListener("scroll", () => {
    const distance = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
    // Content that shrinks also moves the view up, but leaves it at the very end.
    if (scroller.scrollTop < lastTop) isFollowing &&= distance < 2;
    else if (distance < NEAR_END) isFollowing = true;
    lastTop = scroller.scrollTop;
  });
  // Text must not move while it is being selected, and a fold opens where it is.
  let isPressed = false;
  byId("log").addEventListener("mousedown", ({ button }) => (isPressed = button === 0));
  for (const name of ["mouseup", "dragend"]) addEventListener(name, () => (isPressed = false));
  byId("log").addEventListener("click", ({ target }) => {
    const isScrollable = scroller.scrollHeight > scroller.clientHeight;
    if (isScrollable && (target.closest("summary") || !getSelection().isCollapsed))
      isFollowing = false;
  });
  const sizes = new ResizeObserver(() => isFollowing && !isPressed && scrollToEnd());
  sizes.observe(scroller);
  sizes.observe(byId("log"));
}
