// Draws each track on a canvas of its own. Bars narrower than a few pixels are blended, so each pixel is painted once.
const [AXIS, LOOP, LANE, THIN_LANE, MEMORY, GAP] = [18, 20, 24, 18, 72, 3];
const [ABOVE_PEAK, PEAK_REACH] = [16, 6];
const [INK, MUTED, WASH, BAND, AREA, ACCENT] = ["#1c2430", "#5b6779", "#f4f6f9", "#dde3ec", "#b9cbe6", "#2f6fde"];
const [NARROWEST_BAR, NARROWEST_NAME, NARROW_WINDOW, DIMMED] = [4, 48, 640, 0.14];
const [FAINTEST_BAR, FAINTEST_MARK] = [0.1, 0.3]; // as opacities: nothing may vanish, least of all a wait or a clone
const LIGHT_COLOURS = ["other kernel", "reduce-scatter", "repeated by jax.checkpoint"];
const CHANNELS = Object.fromEntries(Object.entries(COLOURS).map(([name, hex]) => [name, [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16))]));

// All tracks show spans of one length. Each has its own start, so that the same instruction can be lined up in all.
const view = { span: stepTime, starts: tracks.map(() => 0), chosen: null, query: "", listed: tracks[0].isMeasured ? 0 : tracks.length - 1, matchAt: -1 };
const plot = { left: 0, width: 1 };
const startOf = (track) => view.starts[tracks.indexOf(track)];
const toX = (track, moment) => plot.left + ((moment - startOf(track)) / view.span) * plot.width;
const toMoment = (track, x) => startOf(track) + ((x - plot.left) / plot.width) * view.span;
const isMark = (lane) => lane === WAITING || lane === RECOMPUTED;

// A far limit would flatten the curves.
const mostBytes = Math.max(...tracks.flatMap(({ memory }) => (memory ? [memory.live, memory.allocated] : [])), 1);
const drawnLimit = ({ limit }) => (limit !== null && limit < 2 * mostBytes ? limit : 0);
const memoryScale = Math.max(mostBytes, ...tracks.map(({ memory }) => (memory ? drawnLimit(memory) : 0)));

function addTrack(track) {
  const [box, heading] = [element("div", "", "track"), element("h3", track.title)];
  heading.append(element("span", track.summary));
  track.canvas = element("canvas");
  track.pen = track.canvas.getContext("2d");
  box.append(heading, track.canvas);
  if (track.memory) {
    const { live, allocated, limit } = track.memory;
    const keys = box.appendChild(element("div", "", "legend"));
    keys.append(legendKey(`alive, at most ${formatSize(live)}`, AREA), legendKey(`XLA allocates ${formatSize(allocated)}`, ACCENT, "line"));
    if (limit !== null) keys.append(legendKey(`limit ${formatSize(limit)}`, "none", drawnLimit(track.memory) ? "line dashed" : "line"));
  }
  byId("tracks").append(box);
}

function layOut(track) {
  const { canvas, pen } = track;
  track.rows = [
    ...Array.from({ length: track.depth }, (_, depth) => ({ name: depth ? "" : "loops", depth, height: LOOP })),
    ...track.lanes.map((lane) => ({ name: lane, lane, height: isMark(lane) ? THIN_LANE : LANE })),
    ...(track.memory ? [{ name: "memory", isMemory: true, height: MEMORY }] : []),
  ];
  const height = track.rows.reduce((top, row) => (row.top = top) + row.height + GAP, AXIS);
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, height * devicePixelRatio];
  plot.left = canvas.clientWidth < NARROW_WINDOW ? 64 : 96;
  plot.width = Math.max(canvas.clientWidth - plot.left, 1);
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";
}

function fill(pen, colour, ...box) {
  pen.fillStyle = colour;
  pen.fillRect(...box);
}

function write(pen, text, x, y, width, colour, style = "11px") {
  const room = Math.floor(width / 6.2);
  pen.font = `${style} system-ui, sans-serif`;
  pen.fillStyle = colour;
  pen.fillText(text.length > room ? `${text.slice(0, Math.max(room - 1, 0))}…` : text, x, y, width);
}

// The pixels between two moments, cut to the plot.
function pixels(track, begin, end) {
  return [begin, end].map((moment) => clamp(toX(track, moment), plot.left, plot.left + plot.width));
}

function drawTrack(track) {
  const { pen, canvas } = track;
  const [from, to] = [startOf(track), startOf(track) + view.span];
  const runs = [...runsBetween(track.entry, STEP, from, to, view.span / plot.width)];
  pen.clearRect(0, 0, canvas.width, canvas.height);
  drawAxis(track);
  for (const row of track.rows) {
    pen.font = "12px system-ui, sans-serif";
    pen.fillStyle = MUTED;
    pen.fillText(row.name, 0, row.top + Math.min(row.height, LANE) / 2, plot.left - 6);
    if (row.depth === undefined) fill(pen, WASH, plot.left, row.top, plot.width, row.height);
    (row.isMemory ? drawMemory : row.lane ? drawLane : drawLoops)(track, row, runs, from, to);
  }
  drawChosen(track);
}

function drawAxis(track) {
  const rough = (view.span * 100) / plot.width;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough);
  for (let tick = Math.ceil(startOf(track) / step); tick * step <= startOf(track) + view.span; tick++) {
    const x = Math.round(toX(track, tick * step));
    if (x < plot.left + plot.width - 60) write(track.pen, tick ? formatTime(tick * step, 6) : "0", x + 4, 8, 96, MUTED);
    fill(track.pen, MUTED, x, 2, 1, AXIS - 5);
  }
}

function drawLoops(track, { depth, top, height }, runs, from, to) {
  for (const [sequence, place] of runs) {
    for (const loop of between(sequence.loops, place, from, to)) {
      if (loop.depth !== depth) continue;
      const [left, right] = pixels(track, ...extentOf(loop, place));
      const pixel = view.span / plot.width; // less than one of a trip does not count
      const [first, last] = [from + pixel, to - pixel].map((moment) => tripAt(loop, place, moment));
      fill(track.pen, BAND, left, top, Math.max(right - left - 1, 0.5), height);
      const areTripsApart = (tripTime(loop) * place.scale) / pixel > NARROWEST_BAR;
      for (let trip = first + 1; areTripsApart && trip <= last; trip++) fill(track.pen, MUTED, toX(track, tripBegin(loop, place, trip)), top + height - 4, 1, 4);
      const which = first === last ? `trip ${first + 1}` : `trips ${first + 1} to ${last + 1}`;
      const title = listed(loop.title, last - first < loop.trips - 1 && which);
      if (right - left > NARROWEST_NAME) write(track.pen, title, left + 5, top + height / 2 - 1, right - left - 10, INK, "600 11px");
    }
  }
}

function drawLane(track, row, runs, from, to) {
  const sums = new Float32Array(4 * Math.ceil(plot.width + 1)); // by pixel: red, green and blue, weighted by the last
  const [perNs, wide] = [plot.width / view.span, []];
  for (const [sequence, place] of runs) {
    for (const bar of between(sequence.lanes.get(row.lane), place, from, to)) {
      const left = clamp((momentOf(place, bar.begin) - from) * perNs, 0, plot.width);
      const right = clamp((momentOf(place, bar.end) - from) * perNs, 0, plot.width);
      if (right - left >= NARROWEST_BAR) wide.push([bar, plot.left + left, right - left]);
      else blend(sums, bar, left, right);
    }
  }
  for (let x = 0; x < plot.width; x++) {
    const [red, green, blue, weight] = sums.subarray(4 * x, 4 * x + 4);
    if (!weight) continue;
    const opacity = clamp(weight, isDimming ? 0 : isMark(row.lane) ? FAINTEST_MARK : FAINTEST_BAR, 1);
    fill(track.pen, `rgb(${red / weight} ${green / weight} ${blue / weight} / ${opacity})`, plot.left + x, row.top, 1, row.height);
  }
  for (const each of wide) drawBar(track.pen, row, ...each);
}

// A match gets a whole pixel, however short it is.
function blend(sums, bar, left, right) {
  const [red, green, blue] = CHANNELS[bar.category];
  for (let x = Math.floor(left); x <= right; x++) {
    const covered = Math.min(right, x + 1) - Math.max(left, x);
    const weight = !isDimming ? covered : bar.isLit ? 1 : covered * DIMMED;
    sums[4 * x] += red * weight;
    sums[4 * x + 1] += green * weight;
    sums[4 * x + 2] += blue * weight;
    sums[4 * x + 3] += weight;
  }
}

function drawBar(pen, { top, height }, bar, left, width) {
  pen.globalAlpha = bar.isLit ? 1 : DIMMED;
  fill(pen, COLOURS[bar.category], left, top, width > 3 * NARROWEST_BAR ? width - 1 : width, height);
  pen.globalAlpha = 1;
  if (width < NARROWEST_NAME) return;
  const name = bar.transfer?.wait?.reason ?? (bar.label.axis ? listed(bar.label.kind, bar.label.axis, bar.label.layer) : bar.name);
  const colour = !bar.isLit ? MUTED : LIGHT_COLOURS.includes(bar.category) ? INK : "#fff";
  write(pen, name, left + 4, top + height / 2, width - 8, colour);
}

const memoryHeight = (bytes) => (bytes / memoryScale) * (MEMORY - ABOVE_PEAK);
const peakOf = ({ memory, sequences }) => momentOf(placeOf(sequences[memory.peak[0]]), memory.peak[1]);

function drawMemory(track, { top }, runs, from, to) {
  const { pen, memory } = track;
  const [highest, bottom] = [new Float64Array(Math.ceil(plot.width)), top + MEMORY];
  for (const [sequence, place] of runs) {
    for (const step of between(sequence.memory, place, from, to)) {
      for (const [begin, end] of outsideLoops(sequence, step)) {
        const [left, right] = [begin, end].map((time) => toX(track, momentOf(place, time)) - plot.left);
        for (let x = Math.max(Math.floor(left), 0); x <= right && x < plot.width; x++) highest[x] = Math.max(highest[x], place.held + step.bytes);
      }
    }
  }
  pen.beginPath();
  pen.moveTo(plot.left, bottom);
  highest.forEach((bytes, x) => [x, x + 1].forEach((edge) => pen.lineTo(plot.left + edge, bottom - memoryHeight(bytes))));
  pen.lineTo(plot.left + plot.width, bottom);
  pen.fillStyle = AREA;
  pen.fill();
  fill(pen, ACCENT, plot.left, Math.round(bottom - memoryHeight(memory.allocated)), plot.width, 1);
  for (let x = 0; drawnLimit(memory) && x < plot.width - 4; x += 8) fill(pen, INK, plot.left + x, Math.round(bottom - memoryHeight(memory.limit)), 4, 1);
  const x = toX(track, peakOf(track));
  if (x < plot.left || x > plot.left + plot.width || !memory.live) return;
  write(pen, "▼", x - 4, bottom - memoryHeight(memory.live) - 4, 12, INK, "9px");
  write(pen, `peak ${formatSize(memory.live)}`, x + 100 < plot.left + plot.width ? x + 7 : x - 92, top + 7, 90, INK);
}

// During a loop the caller's curve stands at the body's peak, and the body's own curve is drawn in its place.
function outsideLoops(sequence, { begin, end }) {
  const parts = [];
  for (const loop of sequence.loops.filter((each) => each.callees.length && each.begin < end && each.end > begin)) {
    if (loop.begin > begin) parts.push([begin, loop.begin]);
    if (loop.end >= end) return parts;
    begin = loop.end;
  }
  return [...parts, [begin, end]];
}

// The chosen bar gets a frame, and so does the same instruction in the other tracks. An array is drawn over its lifetime.
function drawChosen(track) {
  const { pen, rows } = track;
  const [item, place] = counterpart(track, ...chosen()) ?? [];
  if (!item) return;
  const [begin, end] = extentOf(item, place);
  if (end < startOf(track) || begin > startOf(track) + view.span) return;
  const [left, right] = pixels(track, begin, end);
  [pen.strokeStyle, pen.lineWidth] = [INK, 2];
  if (item.lane) {
    const row = rows.find((each) => (item.type === "loop" ? each.depth === item.depth : each.lane === item.lane));
    pen.strokeRect(left, row.top - 1, right - left, row.height + 2);
    return;
  }
  const [height, bottom] = [Math.max(memoryHeight(item.bytes), 16), rows.at(-1).top + MEMORY];
  fill(pen, item.type === "buffer" ? ACCENT : INK, left, bottom - height, Math.max(right - left, 2), height);
  const text = listed(formatSize(item.bytes), item.detail ?? item.name);
  if (right - left > NARROWEST_NAME) write(pen, text, left + 4, bottom - height / 2, right - left - 8, "#fff");
}

// What lies under a point of a canvas, with its place. A bar may be two pixels away.
function itemAt(track, x, y) {
  const row = track.rows.find(({ top, height }) => y >= top && y < top + height);
  if (!row || x < plot.left) return null;
  const [moment, grain] = [toMoment(track, x), view.span / plot.width];
  if (row.isMemory && Math.abs(toX(track, peakOf(track)) - x) <= PEAK_REACH) return [{ peak: track.memory }, STEP];
  const [from, to] = row.lane ? [moment - 2 * grain, moment + 2 * grain] : [moment, moment];
  const spansOf = (sequence) => (row.isMemory ? sequence.memory : row.lane ? sequence.lanes.get(row.lane) : sequence.loops.filter((loop) => loop.depth === row.depth));
  let [found, least] = [null, Infinity];
  for (const [sequence, place] of runsBetween(track.entry, STEP, from, to, row.lane ? grain / 8 : 1)) {
    for (const span of between(spansOf(sequence), place, from, to)) {
      const distance = Math.max(momentOf(place, span.begin) - moment, moment - momentOf(place, span.end), 0);
      if (distance <= least) [found, least] = [[span, place], distance];
    }
  }
  return found;
}
