"""Which frame of a stack is the user's."""

from hangsim import faultinject
from hangsim.faultinject.agent import entries
from hangsim.faultinject.evidence.stacks import CodeFolders, Frame, users_frame, without_hangsim

FOLDERS = CodeFolders("/usr/lib/python3", faultinject.__path__[0])


def test_frames_that_started_a_function_are_not_the_users():
    entry = Frame(entries.__file__, 40, "call")
    bootstrap = Frame("<string>", 2, "<module>")

    assert users_frame([entry, bootstrap], FOLDERS) is None
    assert users_frame([bootstrap], FOLDERS) == bootstrap


def test_users_folder_may_be_named_like_the_agents():
    own = Frame("/project/faultinject/agent/entries.py", 3, "train")

    assert users_frame([own], FOLDERS) == own


def test_hangsims_frames_are_known_where_faulthandler_has_escaped_their_path():
    folders = CodeFolders("/usr/lib/python3", "/home/zoë/faultinject")
    asking = Frame(r"/home/zo\xeb/faultinject/protocol/link.py", 50, "ask")
    own = Frame("/project/train.py", 3, "train")

    assert without_hangsim([asking, own], folders) == [own]
