//! Wide vector instructions, on the processors that have them.

/// Compiles a function once more for each newer kind of x86-64, and chooses between them at run time. Only what is
/// inlined into it gains. On 64-bit ARM the baseline has vectors already.
macro_rules! widest {
    ($function:item) => {
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512vl+avx512vbmi+avx512vpopcntdq+popcnt",
            "x86_64+avx2+popcnt",
        ))]
        $function
    };
}

pub(crate) use widest;
