import pytest
from runtime.worlds import world

__all__ = ["world"]


@pytest.fixture(params=["alone", pytest.param("all-ranks", marks=pytest.mark.mpi)])
def ranks(request):
    return {} if request.param == "alone" else {"comm": request.getfixturevalue("comm")}
