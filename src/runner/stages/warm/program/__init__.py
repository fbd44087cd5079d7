"""Warming from what an unchanged program does."""
