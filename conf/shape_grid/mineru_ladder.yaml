# For `exec`: 269 shapes that are warm five times sooner, at the price of more padding.
axes:
  height: [32, 64, 96, 128, 160, 192, 256, 320, 384, 448, 544, 640, 736, 832, 960]
  width: ${.height}
  lines: [1, 6]
  line_width: [320, 352, 392, 432, 480, 528, 584, 640, 704, 776, 856, 944, 1040, 1152, 1272, 1408, 1552, 1712, 1896,
               2096, 2320, 2560]
