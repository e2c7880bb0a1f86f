"""When did the Nile's flow change?

Data: the yearly volume at Aswan from 1871 to 1970, in 10⁸ m³, from Cobb, The Problem of the Nile
(Biometrika, 1978).
"""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import rbjax as rb

YEARS = np.arange(1871, 1971)
VOLUMES = [
    1120, 1160, 963, 1210, 1160, 1160, 813, 1230, 1370, 1140, 995, 935, 1110, 994, 1020,
    960, 1180, 799, 958, 1140, 1100, 1210, 1150, 1250, 1260, 1220, 1030, 1100, 774, 840,
    874, 694, 940, 833, 701, 916, 692, 1020, 1050, 969, 831, 726, 456, 824, 702,
    1120, 1100, 832, 764, 821, 768, 845, 864, 862, 698, 845, 744, 796, 1040, 759,
    781, 865, 845, 944, 984, 897, 822, 1010, 771, 676, 649, 846, 812, 742, 801,
    1040, 860, 874, 848, 890, 744, 749, 838, 1050, 918, 986, 797, 923, 975, 815,
    1020, 906, 901, 1170, 912, 746, 919, 718, 714, 740,
]  # fmt: skip


def river(years, volumes):
    change = numpyro.sample("change", dist.DiscreteUniform(1872, 1970))
    levels = numpyro.sample("levels", dist.Normal(1000, 200).expand([2]))
    noise = numpyro.sample("noise", dist.LogNormal(5, 0.5))
    mean = jnp.where(years < change, levels[0], levels[1])
    numpyro.sample("volume", dist.Normal(mean, noise), obs=volumes)


belief = rb.infer(*rb.from_numpyro(river, YEARS, VOLUMES), "change")
print(belief)
print(belief.assess(1899))
print(belief.assess(between=(1902, 1970)))  # the first dam at Aswan was finished in 1902
