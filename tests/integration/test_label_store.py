import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
from PIL import Image, PngImagePlugin
from sample_images import create_scene, save_image

from stillhouse.config import ImagesConfig
from stillhouse.data.label_store import LabelEdit, LabelStore, read_added_labels
from stillhouse.data.prepared import NEGATIVES, SUBSETS, PreparedDataset
from stillhouse.data.sources import images
from stillhouse.errors import UserError
from stillhouse.inference.image_io import decode_image
from stillhouse.labeling.queue import LabelingItem
from stillhouse.labeling.session import Answer, LabelingSession
from stillhouse.layout import ProjectLayout

SETTINGS = {"source": "images", "size": 8, "labeled": "labeled", "unlabeled": "unlabeled", "held_out_share": 0.2}
SHEET_PATH = Path("added_labels.csv")


def run_shell(command):
    subprocess.run(
        command.replace("git ", "git -c user.name=Test -c user.email=test@example.com "), shell=True, check=True
    )


@pytest.fixture(autouse=True)
def repository(working_directory):
    for index in range(40):
        save_image(
            create_scene(index, 24),
            working_directory / ("unlabeled" if index < 20 else f"labeled/{'ab'[index % 2]}") / f"{index}.png",
        )
    SHEET_PATH.write_text("path,label\n")
    run_shell("git init -q; printf '*.png\\n.stillhouse' > .gitignore; git add -A; git commit -qm start")


def open_store(**settings):
    return LabelStore(ProjectLayout(Path.cwd(), Path.cwd()), ImagesConfig(**SETTINGS | settings))


def save_label(*fields):
    [(_, entry)] = open_store().save_labels([LabelEdit(*fields)])
    return entry


def read_labels():
    return {entry.path: entry.label for entry in open_store().read_labels()}


def prepare_files(**settings):
    """Return each image's subset and label, checked against the prepared arrays, and the unused labels."""
    open_store(**settings).synchronize()
    data = PreparedDataset(Path("prepared"))
    inventory = images.prepare_dataset(ImagesConfig(**SETTINGS | settings), data, Path.cwd())
    files = {path: (subset, label) for path, subset, label in inventory.files}
    for subset in (*SUBSETS, NEGATIVES):
        paths = [path for path in files if files[path][0] == subset]
        assert data.get_images(subset)[:].tolist() == [decode_image(path, [3, 8, 8]).tolist() for path in paths]
        if (labels := data.get_labels(subset)) is not None:
            assert [data.classes[label] for label in labels] == [files[path][1] for path in paths]
    return files, inventory.unused_labels


def find_first_path(files, subset):
    return next(path for path in files if files[path][0] == subset)


def test_added_labels_join_the_labeled_subset_or_correct_a_label_and_move_no_pixels(working_directory):
    before, _ = prepare_files()
    stored = {path: path.read_bytes() for path in working_directory.glob("prepared/*/images.npy")}
    new, held_out, val = (find_first_path(before, subset) for subset in ("unlabeled", "held_out", "val"))
    other = "b" if before[val][1] == "a" else "a"
    windows_path = val.replace("/", "\\")
    rows = [
        "Path;Label;note",
        f"{new};b ;",
        f"{working_directory / held_out};a;?",
        f"{windows_path};{other}",
        "gone.png;a",
    ]
    SHEET_PATH.write_bytes("".join(f"{row}\r\n" for row in rows).encode("utf-8-sig"))
    after, unused = prepare_files()
    assert after == before | {new: ("labeled", "b"), held_out: ("labeled", "a"), val: ("val", other)}
    assert unused == ["gone.png: no such file"]
    assert {path: path.read_bytes() for path in stored} == stored


def test_a_new_class_follows_the_others_and_may_have_test_images():
    before, _ = prepare_files()
    new = find_first_path(before, "unlabeled")
    SHEET_PATH.write_text(f"path,label\n{new},0 new\ngone.png,unused\n")
    assert prepare_files()[0] == before | {new: ("labeled", "0 new")}
    assert PreparedDataset(Path("prepared")).classes == ["a", "b", "0 new"]

    for index, name in enumerate(["a", "0 new"]):
        save_image(create_scene(100 + index, 24), Path(f"test/{name}/image.png"))
    assert prepare_files(test="test")[0]["test/0 new/image.png"] == ("test", "0 new")


def test_negatives_leave_every_subset():
    before, _ = prepare_files()
    paths = {subset: find_first_path(before, subset) for subset in ("unlabeled", "held_out", "labeled")}
    new = [path for path in before if before[path][0] == "unlabeled"][2]
    SHEET_PATH.write_text(f"path,label\n{new},a\n" + "".join(f"{path},(none)\n" for path in paths.values()))
    after, unused = prepare_files()
    assert after == before | {
        new: ("labeled", "a"),
        paths["unlabeled"]: (NEGATIVES, ""),
        paths["held_out"]: (NEGATIVES, ""),
        paths["labeled"]: ("left_out", ""),
    }
    assert (unused, PreparedDataset(Path("prepared")).classes) == ([], ["a", "b"])


def test_a_project_with_no_labels_takes_added_ones():
    settings = {"labeled": None, "classes": ["a", "b"], "held_out_share": 0}
    before, _ = prepare_files(**settings)
    new, tested = find_first_path(before, "unlabeled"), find_first_path(before, "test")
    SHEET_PATH.write_text(f"path,label\n{new},b\n{tested},a\n")
    after, unused = prepare_files(**settings)
    assert after == before | {new: ("labeled", "b")}
    assert len(unused) == 1 and unused[0].startswith(tested)


def test_labels_follow_the_images_through_renumbering_a_move_and_new_metadata():
    SHEET_PATH.write_text("path,label\n" + "".join(f"unlabeled/{index}.png,{'ab'[index % 2]}\n" for index in range(6)))
    prepare_files()
    Path("unlabeled/0.png").unlink()
    for index in range(1, 20):
        Path(f"unlabeled/{index}.png").rename(f"unlabeled/{index - 1}.png")
    (tags := PngImagePlugin.PngInfo()).add_text("rating", "5")
    Image.open("unlabeled/2.png").save("unlabeled/2.png", pnginfo=tags)
    Path("unlabeled").rename("moved")
    files, unused = prepare_files(unlabeled="moved")
    added = {path: label for path, (_, label) in files.items() if path.startswith("moved") and label}
    assert added == {f"moved/{index - 1}.png": "ab"[index % 2] for index in range(1, 6)}
    assert unused == ["unlabeled/0.png: no image has this content"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("unlabeled/1.png,A", "another spelling of 'a'"),
        ("unlabeled/1.png,new class\nunlabeled/2.png,new_class", "another spelling of 'new class'"),
        ("unlabeled/1.png,a|b", "several classes"),
        ("unlabeled/1.png,a\n./unlabeled/1.png,b", "two labels"),
        ('"unlabeled/1.png,a', "quote"),
    ],
)
def test_an_invalid_sheet_is_rejected(rows, message):
    SHEET_PATH.write_text(f"path,label\n{rows}\n")
    with pytest.raises(UserError, match=message):
        prepare_files()


@pytest.mark.parametrize(
    "command", ["git reset -q --hard", "git stash -q", "git checkout -q HEAD -- .", "cp older.csv added_labels.csv"]
)
def test_labels_that_the_sheet_loses_are_restored(command):
    store = open_store()
    first = save_label("unlabeled/0.png", "a")
    shutil.copy(SHEET_PATH, "older.csv")
    save_label("unlabeled/0.png", "b", first.revision)
    save_label("unlabeled/1.png", "a")
    run_shell(command)
    assert "had lost 2 answers" in store.synchronize()[0]
    assert read_labels() == {"unlabeled/0.png": "b", "unlabeled/1.png": "a"}
    assert store.synchronize() == []


def test_edits_in_a_spreadsheet_hold_and_a_past_commit_keeps_its_own_labels():
    store = open_store()
    for name in ("unlabeled/0.png", "unlabeled/1.png"):
        save_label(name, "a")
    SHEET_PATH.write_text(SHEET_PATH.read_text().replace("0.png,a", "0.png,b").replace("1.png,a", "1.png,"))
    assert store.synchronize() == ["2 labels were changed in added_labels.csv."]
    run_shell("git commit -qm labels; git clone -q . clone; git checkout -q HEAD~")
    assert (store.synchronize(), read_labels()) == ([], {})
    run_shell("git checkout -q -")
    assert (store.synchronize(), read_labels()) == ([], {"unlabeled/0.png": "b", "unlabeled/1.png": ""})
    assert (Path("clone") / SHEET_PATH).read_bytes() == SHEET_PATH.read_bytes()


def test_a_missing_sheet_is_an_error():
    SHEET_PATH.unlink()
    with pytest.raises(UserError, match=r"added_labels\.csv is missing"):
        prepare_files(added_labels=SHEET_PATH.name)


def open_session(items, **options):
    session = LabelingSession(items, ["a", "b"], open_store(), **options)
    return session, [item["id"] for item in session.get_state()["images"]]


def save_answer(session, *fields, is_undo=False):
    return session.save_answers([Answer(*fields)], is_undo)[0]


def undo_answer(session, result):
    previous = result["previous"]
    return save_answer(
        session, previous["id"], previous["label"], result["revision"], previous["reviewed"], is_undo=True
    )


def test_a_batch_with_a_conflict_saves_nothing():
    session, image_ids = open_session([LabelingItem(f"unlabeled/{index}.png", ["a"]) for index in range(2)])
    save_label("unlabeled/1.png", "b")
    with pytest.raises(UserError, match="labelled b elsewhere"):
        session.save_answers([Answer(image_id, "a") for image_id in image_ids])
    open_store().synchronize()
    assert read_labels() == {"unlabeled/1.png": "b"}


def test_an_undo_restores_the_previous_answer_unless_the_image_was_labeled_elsewhere():
    session, [image_id] = open_session([LabelingItem("unlabeled/0.png", ["a"])])
    for label in ("a", "", "(none)"):
        undo_answer(session, save_answer(session, image_id, label))
        assert session.select_batch(9, False)["ids"] == [image_id]
    first = save_answer(session, image_id, "a")
    assert undo_answer(session, save_answer(session, image_id, "b", first["revision"]))["answer"] == "a"
    with pytest.raises(UserError, match="elsewhere"):
        undo_answer(session, first)


def test_an_undo_keeps_the_label_from_before_a_metadata_edit():
    save_label("unlabeled/0.png", "a")
    (tags := PngImagePlugin.PngInfo()).add_text("rating", "5")
    Image.open("unlabeled/0.png").save("unlabeled/0.png", pnginfo=tags)
    session, [image_id] = open_session([LabelingItem("unlabeled/0.png", ["b"], "a")])
    undo_answer(session, save_answer(session, image_id, "b"))
    assert prepare_files()[0]["unlabeled/0.png"] == ("labeled", "a")


def test_a_session_adds_only_valid_classes_and_only_for_a_trainable_teacher():
    session, [image_id] = open_session([LabelingItem("unlabeled/0.png", ["a"])])
    for name in (" ", "A", "(none)", "a;b", "two\nlines"):
        with pytest.raises(UserError):
            session.add_class(name)
    session.add_class(" c ")
    save_answer(session, image_id, "c")
    assert open_session([])[0].classes == ["a", "b", "c"]
    with pytest.raises(UserError, match="train: none"):
        LabelingSession([], ["a", "b"], open_store(), can_add_classes=False).add_class("d")


def test_an_unreadable_image_is_in_no_later_batch():
    session, image_ids = open_session([LabelingItem(f"unlabeled/{index}.png", ["a"]) for index in range(2)])
    Path("unlabeled/0.png").unlink()
    with pytest.raises(FileNotFoundError):
        session.render_jpeg(image_ids[0], 64)
    assert session.select_batch(9, False)["ids"] == image_ids[1:]


def test_concurrent_sessions_lose_no_label_and_reject_stale_revisions():
    items = [LabelingItem(f"unlabeled/{index}.png", ["a"], "") for index in range(20)]
    (first, image_ids), (second, _) = open_session(items), open_session(items)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: save_answer([first, second][n % 2], image_ids[n], "ab"[n % 2], 0), range(20)))
    assert read_labels() == {f"unlabeled/{index}.png": "ab"[index % 2] for index in range(20)}
    with pytest.raises(UserError, match="labelled a elsewhere"):
        save_answer(second, image_ids[0], "b", 0)
    assert save_answer(second, image_ids[0], "", 0)["answer"] == "a"
    assert save_answer(second, image_ids[0], "b", second.get_state()["images"][0]["revision"])["answer"] == "b"


def test_a_suspected_label_error_is_reviewed_once_and_a_skip_keeps_its_correction():
    SHEET_PATH.write_text("path,label\nunlabeled/0.png,a\nunlabeled/1.png,b\n")
    items = [LabelingItem(f"unlabeled/{index}.png", ["b"], "a") for index in range(4)]
    session, image_ids = open_session(items)
    assert [item["answer"] for item in session.get_state()["images"]] == [None, "b", None, None]
    for image_id, label in zip(image_ids, ["a", "", ""], strict=False):
        save_answer(session, image_id, label, 1)
    assert [item["answer"] for item in open_session(items)[0].get_state()["images"]] == ["a", "b", "", None]


def test_a_file_that_was_replaced_after_it_was_shown_is_not_labeled():
    session, [image_id] = open_session([LabelingItem("unlabeled/0.png", ["a"], "")])
    Path("unlabeled/1.png").replace("unlabeled/0.png")
    with pytest.raises(UserError, match="has changed"):
        save_answer(session, image_id, "a", 0)


def test_saving_a_label_keeps_what_the_user_wrote():
    SHEET_PATH.write_text("note;path;label\nblurred;unlabeled/0.png;a\n")
    Path("unlabeled/1.png").rename("=b.png")
    save_label("=b.png", "=dog")
    cells = [line.split(";")[:3] for line in SHEET_PATH.read_text().splitlines()]
    assert cells == [["note", "path", "label"], ["blurred", "unlabeled/0.png", "a"], ["", "./=b.png", "'=dog"]]
    assert read_labels()["./=b.png"] == "=dog"


def append_row(row):
    SHEET_PATH.write_text(f"{SHEET_PATH.read_text()}{row}\n")


def test_a_new_row_for_a_reused_path_labels_the_present_image():
    append_row("unlabeled/5.png,a")
    open_store().synchronize()
    Path("unlabeled/5.png").rename("unlabeled/earlier.png")
    Path("unlabeled/6.png").rename("unlabeled/5.png")
    append_row("unlabeled/5.png,a")
    files, _ = prepare_files()
    assert files["unlabeled/5.png"] == files["unlabeled/earlier.png"] == ("labeled", "a")


def test_a_stale_manually_entered_row_does_not_revert_a_correction():
    append_row("unlabeled/0.png,a")
    stale_text = SHEET_PATH.read_text()
    save_label("unlabeled/0.png", "b", 1, True)
    SHEET_PATH.write_text(stale_text)
    assert "restored" in open_store().synchronize()[0]
    assert read_labels() == {"unlabeled/0.png": "b"}


def test_a_second_edit_in_a_spreadsheet_that_stayed_open_holds():
    save_label("unlabeled/0.png", "a")
    open_text = SHEET_PATH.read_text()
    for label in ("b", "c"):
        SHEET_PATH.write_text(open_text.replace("0.png,a", f"0.png,{label}"))
        open_store().synchronize()
        assert read_labels() == {"unlabeled/0.png": label}


def test_a_label_saved_at_a_past_commit_survives_the_return_to_the_branch():
    store = open_store()
    save_label("unlabeled/0.png", "b")
    save_label("unlabeled/0.png", "a", 1)
    run_shell("git commit -qam labels; git checkout -q HEAD~")
    save_label("unlabeled/0.png", "c")
    run_shell("git checkout -qf -")
    store.synchronize()
    assert read_labels() == {"unlabeled/0.png": "c"}


def test_a_correction_after_a_metadata_edit_replaces_the_label_and_a_conflict_is_an_error():
    save_label("unlabeled/0.png", "a")
    (tags := PngImagePlugin.PngInfo()).add_text("rating", "5")
    Image.open("unlabeled/0.png").save("unlabeled/0.png", pnginfo=tags)
    save_label("unlabeled/0.png", "b")
    assert {entry.label for entry in open_store().read_labels()} == {"b"}
    SHEET_PATH.write_text(SHEET_PATH.read_text().replace("0.png,b", "0.png,a", 1))
    with pytest.raises(UserError, match="same pixels and two labels"):
        prepare_files()


def test_no_class_is_an_answer_that_differs_from_a_skip_and_from_no_answer():
    items = [LabelingItem(f"unlabeled/{index}.png", ["a"]) for index in range(4)]
    session, image_ids = open_session(items, is_multilabel=True)
    session.save_answers([Answer(*fields) for fields in zip(image_ids, ["a;b", "(none)", ""], strict=False)])
    run_shell("git checkout -q HEAD -- .")  # the journal restores all three
    session, _ = open_session(items, is_multilabel=True)
    assert [image["answer"] for image in session.get_state()["images"]] == ["a;b", "(none)", "", None]
    with pytest.raises(UserError, match=r"labelled \(none\) elsewhere"):
        session.save_answers([Answer(image_ids[1], "")], is_undo=True)


def test_the_order_of_classes_causes_no_conflict_and_is_no_correction():
    SHEET_PATH.write_text("path,label\nunlabeled/0.png,b; a\n./unlabeled/0.png,a;b\n")
    session, [image_id] = open_session([LabelingItem("unlabeled/0.png", ["a"], "a;b")], is_multilabel=True)
    assert session.select_batch(9, False)["ids"] == [image_id]
    with pytest.raises(UserError, match="elsewhere"):
        save_answer(session, image_id, "a", 0)
    assert save_answer(session, image_id, "a;b", 0)["answer"] == "a;b"


@pytest.mark.parametrize("delimiter", ",;")
def test_classes_that_an_unquoted_delimiter_splits_off_are_not_dropped(delimiter):
    SHEET_PATH.write_text("path,label\nunlabeled/0.png,a,b\n".replace(",", delimiter))
    store = open_store()
    store.synchronize()
    with pytest.raises(UserError, match="'b' in an unnamed column"):
        read_added_labels(store.layout, store.settings, is_multilabel=True)
    SHEET_PATH.write_text(f'path{delimiter}label\nunlabeled/0.png{delimiter}"a;b"\n')
    store.synchronize()
    assert [entry.label for entry in read_added_labels(store.layout, store.settings, is_multilabel=True)] == ["a;b"]


def test_every_class_of_a_multilabel_answer_must_be_known():
    session, [image_id] = open_session([LabelingItem("unlabeled/0.png", ["a"])], is_multilabel=True)
    for label in ("a;c", "a;(none)"):
        with pytest.raises(UserError, match="not one of the classes"):
            save_answer(session, image_id, label)
    with pytest.raises(UserError, match="separates classes"):
        session.add_class("c;d")
    session.add_class("c")
    save_answer(session, image_id, "a;c")
    assert open_session([], is_multilabel=True)[0].classes == ["a", "b", "c"]


def test_an_answer_reads_the_journal_once_and_a_batch_reads_only_a_changed_sheet(monkeypatch):
    session, image_ids = open_session([LabelingItem(f"unlabeled/{index}.png", ["a"]) for index in range(3)])
    readers = [Mock(wraps=session.store.read_journal), Mock(wraps=session.store.open_sheet)]
    monkeypatch.setattr(session.store, "read_journal", readers[0])
    monkeypatch.setattr(session.store, "open_sheet", readers[1])
    save_answer(session, image_ids[0], "a")
    assert session.select_batch(9, False)["ids"] == image_ids[1:]
    assert [reader.call_count for reader in readers] == [1, 1]

    save_label("unlabeled/1.png", "b")  # through another store
    assert session.select_batch(9, False)["ids"] == image_ids[2:]
