// Scrolls each chart to its latest night, and links it to an overview of the whole season.

function initializeChart(scroller) {
  const overview = scroller.parentElement.querySelector(".overview");
  const visibleRange = overview.querySelector(".visible-range");

  function updateOverview() {
    const nightsPerPx = overview.viewBox.baseVal.width / scroller.scrollWidth;
    overview.toggleAttribute("hidden", scroller.scrollWidth <= scroller.clientWidth);
    visibleRange.setAttribute("x", scroller.scrollLeft * nightsPerPx);
    visibleRange.setAttribute("width", scroller.clientWidth * nightsPerPx);
  }

  function scrollToPointer(event) {
    if (!event.buttons) return;
    const { left, width } = overview.getBoundingClientRect();
    scroller.scrollLeft = ((event.clientX - left) / width) * scroller.scrollWidth - scroller.clientWidth / 2;
  }

  overview.addEventListener("pointerdown", scrollToPointer);
  overview.addEventListener("pointermove", scrollToPointer);
  scroller.addEventListener("scroll", updateOverview);
  window.addEventListener("resize", updateOverview);
  scroller.scrollLeft = scroller.scrollWidth;
  updateOverview();
}

document.querySelectorAll(".chart-scroller").forEach(initializeChart);
