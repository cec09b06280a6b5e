"""Secure sums between workers, by the double masking of Bonawitz et al. (2017)."""
