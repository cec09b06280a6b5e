"""Typed values as columns: conversion from and to Python, packing, and digests."""
