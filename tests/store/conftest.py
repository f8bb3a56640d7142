from tests.teacher.conftest import server  # noqa: F401
