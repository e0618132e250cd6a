"""The numbers in the paper's Tables 3 to 9, for comparison only.

Ibaisi et al., "A Comparative Study of Federated Learning and Amino Acid Encoding with IoT Malware
Detection as a Case Study". Keys are (experiment, features, partition).
"""

SITE_ROW_RANGE = 50, 1800  # the approximate minimum and maximum at alpha 0.1
METRICS = ("accuracy", "precision", "recall", "f1", "auc", "mcc")
MEANS = {
    ("exp1", "raw", "centralized"): (0.9859, 0.9838, 0.9819, 0.9855, 0.9929, 0.9710),
    ("exp1", "raw", "iid"): (0.9856, 0.9886, 0.9870, 0.9872, 0.9943, 0.9736),
    ("exp1", "raw", "dirichlet"): (0.9901, 0.9833, 0.9833, 0.9874, 0.9856, 0.9696),
    ("exp1", "amino", "centralized"): (0.9292, 0.9278, 0.9247, 0.9298, 0.9706, 0.8447),
    ("exp1", "amino", "iid"): (0.9323, 0.9287, 0.9347, 0.9298, 0.9748, 0.8632),
    ("exp1", "amino", "dirichlet"): (0.9247, 0.9304, 0.9256, 0.9211, 0.9689, 0.8448),
    ("exp2", "raw", "centralized"): (0.9798, 0.9802, 0.9791, 0.9773, 0.9927, 0.9589),
    ("exp2", "raw", "iid"): (0.9740, 0.9723, 0.9739, 0.9726, 0.9819, 0.9461),
    ("exp2", "raw", "dirichlet"): (0.7996, 0.8200, 0.7956, 0.7921, 0.8846, 0.6055),
    ("exp2", "amino", "centralized"): (0.9760, 0.9772, 0.9772, 0.9777, 0.9890, 0.9513),
    ("exp2", "amino", "iid"): (0.9714, 0.9692, 0.9646, 0.9682, 0.9807, 0.9412),
    ("exp2", "amino", "dirichlet"): (0.8146, 0.8250, 0.8117, 0.8035, 0.8833, 0.6337),
    ("exp3", "raw", "centralized"): (0.9770, 0.9750, 0.9795, 0.9794, 0.9889, 0.9569),
    ("exp3", "raw", "iid"): (0.9779, 0.9761, 0.9754, 0.9735, 0.9881, 0.9497),
    ("exp3", "raw", "dirichlet"): (0.9696, 0.9717, 0.9746, 0.9721, 0.9883, 0.9465),
    ("exp3", "amino", "centralized"): (0.9294, 0.9308, 0.9316, 0.9298, 0.9709, 0.8606),
    ("exp3", "amino", "iid"): (0.9332, 0.9335, 0.9304, 0.9371, 0.9738, 0.8665),
    ("exp3", "amino", "dirichlet"): (0.9295, 0.9226, 0.9275, 0.9294, 0.9685, 0.8532),
}
DEVIATIONS = {
    ("exp1", "raw", "centralized"): (0.0026, 0.0022, 0.0027, 0.0026, 0.0016, 0.0072),
    ("exp1", "raw", "iid"): (0.0026, 0.0009, 0.0014, 0.0029, 0.0036, 0.0045),
    ("exp1", "raw", "dirichlet"): (0.0026, 0.0030, 0.0059, 0.0025, 0.0039, 0.0083),
    ("exp1", "amino", "centralized"): (0.0073, 0.0023, 0.0038, 0.0044, 0.0042, 0.0148),
    ("exp1", "amino", "iid"): (0.0034, 0.0024, 0.0101, 0.0041, 0.0012, 0.0098),
    ("exp1", "amino", "dirichlet"): (0.0061, 0.0045, 0.0047, 0.0043, 0.0015, 0.0213),
    ("exp2", "raw", "centralized"): (0.0032, 0.0070, 0.0039, 0.0043, 0.0039, 0.0026),
    ("exp2", "raw", "iid"): (0.0082, 0.0012, 0.0042, 0.0035, 0.0079, 0.0056),
    ("exp2", "raw", "dirichlet"): (0.0165, 0.0039, 0.0113, 0.0057, 0.0031, 0.0151),
    ("exp2", "amino", "centralized"): (0.0024, 0.0020, 0.0024, 0.0046, 0.0019, 0.0067),
    ("exp2", "amino", "iid"): (0.0010, 0.0062, 0.0061, 0.0019, 0.0042, 0.0057),
    ("exp2", "amino", "dirichlet"): (0.0080, 0.0086, 0.0141, 0.0089, 0.0076, 0.0081),
    ("exp3", "raw", "centralized"): (0.0014, 0.0042, 0.0067, 0.0025, 0.0053, 0.0069),
    ("exp3", "raw", "iid"): (0.0060, 0.0033, 0.0008, 0.0009, 0.0015, 0.0070),
    ("exp3", "raw", "dirichlet"): (0.0051, 0.0036, 0.0028, 0.0051, 0.0032, 0.0031),
    ("exp3", "amino", "centralized"): (0.0067, 0.0062, 0.0028, 0.0068, 0.0032, 0.0083),
    ("exp3", "amino", "iid"): (0.0037, 0.0071, 0.0043, 0.0056, 0.0056, 0.0127),
    ("exp3", "amino", "dirichlet"): (0.0042, 0.0102, 0.0032, 0.0051, 0.0010, 0.0091),
}

# Precision, recall and F1.
PER_CLASS = {
    ("exp3", "raw", "centralized"): {
        "benign": (0.987, 0.991, 0.989),
        "dos": (0.965, 0.958, 0.961),
        "probe": (0.972, 0.968, 0.970),
        "web-attack": (0.988, 0.997, 0.992),
    },
    ("exp3", "raw", "iid"): {
        "benign": (0.985, 0.989, 0.987),
        "dos": (0.961, 0.954, 0.958),
        "probe": (0.968, 0.965, 0.967),
        "web-attack": (0.986, 0.996, 0.991),
    },
    ("exp3", "raw", "dirichlet"): {
        "benign": (0.983, 0.987, 0.985),
        "dos": (0.958, 0.951, 0.954),
        "probe": (0.965, 0.962, 0.964),
        "web-attack": (0.990, 0.996, 0.993),
    },
    ("exp3", "amino", "centralized"): {
        "benign": (0.952, 0.965, 0.958),
        "dos": (0.901, 0.885, 0.893),
        "probe": (0.918, 0.902, 0.910),
        "web-attack": (0.949, 0.972, 0.960),
    },
    ("exp3", "amino", "iid"): {
        "benign": (0.954, 0.967, 0.960),
        "dos": (0.905, 0.889, 0.897),
        "probe": (0.920, 0.905, 0.912),
        "web-attack": (0.951, 0.974, 0.962),
    },
    ("exp3", "amino", "dirichlet"): {
        "benign": (0.949, 0.963, 0.956),
        "dos": (0.898, 0.881, 0.889),
        "probe": (0.915, 0.899, 0.907),
        "web-attack": (0.950, 0.972, 0.961),
    },
}

# Pairs of (features, partition). T_TESTS lists (t, p) in this order, where the paper has them.
COMPARISONS = (
    (("raw", "centralized"), ("raw", "iid")),
    (("raw", "centralized"), ("raw", "dirichlet")),
    (("raw", "iid"), ("raw", "dirichlet")),
    (("raw", "centralized"), ("amino", "centralized")),
    (("raw", "iid"), ("amino", "iid")),
)
T_TESTS: dict[str, tuple[tuple[float, str], ...]] = {
    "exp1": (
        (-0.207, "0.846"),
        (-2.228, "0.090"),
        (-3.537, "0.024"),
        (19.261, "<0.001"),
        (17.617, "<0.001"),
    ),
    "exp2": ((2.484, "0.068"), (31.023, "<0.001"), (27.169, "<0.001"), (2.780, "0.050")),
    "exp3": ((-1.027, "0.362"), (2.176, "0.095"), (2.468, "0.069"), (18.355, "<0.001")),
}

# Parameter count, parameter size, rounds, traffic per site, and run time on an RTX 3090.
COSTS = {
    "exp1": ("2,882", "11.3 KB", "50", "1.1 MB", "45 to 90 min"),
    "exp2": ("70,532", "275.5 KB", "100", "53.8 MB", "4 to 6 h"),
}
