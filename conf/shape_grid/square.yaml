# Every height and width from 64 to 960 in steps of 32, at batch 1: the defaults.
{}
