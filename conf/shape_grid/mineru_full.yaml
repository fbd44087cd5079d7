# Every shape that MinerU can send.
min_side: 32
batch: {min: 1, max: 16}
axes:
  lines: {min: 1, max: 6}
  line_width: {min: 320, max: 2560}
