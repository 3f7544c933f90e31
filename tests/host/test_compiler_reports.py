from cutjit.runtime.inspection import FunctionResources, functions_in

LOG = """\
ptxas info    : 0 bytes gmem
ptxas info    : Compiling entry function '_Z4mainv' for 'sm_100a'
ptxas info    : Function properties for _Z4mainv
    1480 bytes stack frame, 3072 bytes spill stores, 3100 bytes spill loads
ptxas info    : Used 255 registers, used 7 barriers, 1480 bytes cumulative stack size, 1024 bytes smem
ptxas info    : Function properties for _Z6helperv
    8 bytes stack frame, 4 bytes spill stores, 4 bytes spill loads
ptxas info    : Compiling entry function '_Z6reducev' for 'sm_100a'
ptxas info    : Function properties for _Z6reducev
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 32 registers, used 0 barriers
"""


def test_each_kernel_gets_its_own_figures():
    assert functions_in(LOG) == (
        FunctionResources("_Z4mainv", 255, 1024, 1480, spill_store_bytes=3072, spill_load_bytes=3100),
        FunctionResources("_Z6reducev", 32, 0, 0, spill_store_bytes=0, spill_load_bytes=0),
    )
