"""The part of CuPy that the project may use. To use more, add it here.

Each entry lists the parameters that may be passed, in order; those after `*` go by keyword only.
A test holds every entry against the real CuPy. Leave out what CuPy 14.0 lacks. A parameter called
first, second and so on has no name that both versions know.
"""

FUNCTIONS = {
    "all": "a axis * keepdims",
    "any": "a axis * keepdims",
    "arange": "start stop step * dtype",
    "argmax": "a axis * keepdims",
    "argmin": "a axis * keepdims",
    "argsort": "a axis",
    "ascontiguousarray": "a dtype",
    "broadcast_to": "array shape",
    "clip": "a a_min a_max out",
    "concatenate": "tup axis",
    "copy": "a",
    "copyto": "dst src * where",
    "count_nonzero": "a axis",
    "cumsum": "a axis dtype out",
    "diagonal": "a offset axis1 axis2",
    "diff": "a n axis",
    "einsum": "subscripts first second third",
    "empty": "shape dtype",
    "empty_like": "prototype dtype * shape",
    "eye": "N M k dtype",
    "fill_diagonal": "a val",
    "flatnonzero": "a",
    "flip": "a axis",
    "full": "shape fill_value dtype",
    "full_like": "a fill_value dtype",
    "isin": "element test_elements",
    "lexsort": "keys",
    "matmul": "x1 x2 out",
    "max": "a axis * out keepdims",
    "mean": "a axis dtype * keepdims",
    "min": "a axis * out keepdims",
    "nonzero": "a",
    "ones": "shape dtype",
    "ones_like": "a dtype",
    "partition": "a kth axis",
    "ravel": "a",
    "repeat": "a repeats axis",
    "reshape": "a second",
    "searchsorted": "a v side",
    "sort": "a axis",
    "stack": "tup axis",
    "sum": "a axis dtype out keepdims",
    "swapaxes": "a axis1 axis2",
    "take": "a indices axis out",
    "take_along_axis": "a indices axis",
    "trace": "a offset axis1 axis2 dtype",
    "transpose": "a axes",
    "unique": "ar return_index return_inverse return_counts",
    "where": "condition x y",
    "zeros": "shape dtype",
    "zeros_like": "a dtype",
}

METHODS = {
    "all": "axis * keepdims",
    "any": "axis * keepdims",
    "argmax": "axis * keepdims",
    "argmin": "axis * keepdims",
    "astype": "dtype * order copy",
    "clip": "min max out",
    "copy": "order",
    "cumsum": "axis dtype out",
    "diagonal": "offset axis1 axis2",
    "fill": "value",
    "max": "axis * out keepdims",
    "mean": "axis dtype * keepdims",
    "min": "axis * out keepdims",
    "nonzero": "",
    "ravel": "",
    "reshape": "first second third fourth",
    "squeeze": "axis",
    "sum": "axis dtype out keepdims",
    "swapaxes": "axis1 axis2",
    "take": "indices axis out",
    "transpose": "first second third fourth",
    "view": "dtype",
}

# These take operands, `out` and `dtype`. None has `where`, `reduce` or `reduceat`, and only
# `minimum` has `at`.
UFUNCS = """
    abs absolute add arcsin bitwise_and bitwise_or bitwise_xor ceil cos divide equal exp floor
    floor_divide fmin greater greater_equal invert isfinite isinf isnan left_shift less less_equal
    log log1p log2 logical_and logical_not logical_or maximum minimum multiply negative not_equal
    power remainder right_shift rint sign sin sqrt square subtract
"""

# Names that CuPy takes from NumPy unchanged.
CONSTANTS = """
    bool_ dtype finfo float16 float32 float64 iinfo inf int8 int16 int32 int64 intp nan newaxis pi
    uint8 uint16 uint32 uint64
"""

# How often a call waits for the device, because the host needs its result's size or range.
SYNCHRONIZATIONS = {"flatnonzero": 1, "nonzero": 1, "unique": 1}
