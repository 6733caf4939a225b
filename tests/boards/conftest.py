from tests.boards.fixtures import bench, board  # noqa: F401
