import subprocess

from stillhouse.layout import ProjectLayout
from stillhouse.pipeline.publisher_client import PublisherClient


def test_the_inherited_lock_is_held_until_the_child_process_exits(tmp_path):
    client = PublisherClient(ProjectLayout(tmp_path, tmp_path), parent_pid=1)
    with client.try_lock() as lock:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[lock.fileno()])
    with child:  # on exit, closes the child's stdin and waits for it
        assert client.try_lock() is None
    lock = client.try_lock()
    assert lock is not None
    lock.close()
