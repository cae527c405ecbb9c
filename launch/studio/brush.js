// A stroke is only sketched here. The server paints it, so that every pixel has an exact class.
let points = null;

function extend(event) {
  const box = element.querySelector("img").getBoundingClientRect();
  points.push([(event.clientX - box.left) / box.width, (event.clientY - box.top) / box.height]);
  const dot = document.body.appendChild(document.createElement("div"));
  const width = props.brush * box.width;
  dot.className = "brush-dot";
  dot.style.cssText = `left: ${event.clientX - width / 2}px; top: ${event.clientY - width / 2}px;
    width: ${width}px; height: ${width}px; background: ${props.value.colour}`;
}

element.addEventListener("pointerdown", (event) => {
  if (event.button !== 0) return;
  element.setPointerCapture(event.pointerId);
  points = [];
  extend(event);
});
element.addEventListener("pointermove", (event) => points && extend(event));
element.addEventListener("lostpointercapture", () => {
  const dots = document.querySelectorAll(".brush-dot");
  setTimeout(() => dots.forEach((dot) => dot.remove()), 400);
  trigger("stroke", { points });
  points = null;
});
