"""Secure sums over workers, by the double masking of Bonawitz et al. (2017).

`participant` is a worker's side, and `masks` has the cryptography that both sides use. The driver's
side is `fedra.executors.federating.secure_sums`.
"""
