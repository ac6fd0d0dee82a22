import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stillhouse.data import arrays
from stillhouse.data.arrays import GrowingArray, map_array
from stillhouse.errors import UserError


def test_a_half_written_array_does_not_load(working_directory):
    file = GrowingArray(working_directory / "a.npy", [2], np.float32)
    file.append(np.ones((3, 2)))
    with pytest.raises(UserError, match="damaged"):
        map_array(file.path)
    file.finish()
    assert np.load(file.path).tolist() == [[1, 1]] * 3


@given(st.sets(st.integers(0, 199)) | st.sets(st.integers(0, 199), max_size=3).map(set(range(200)).difference))
def test_keep_rows_compacts_the_file_to_the_selected_rows(tmp_path_factory, kept_rows):
    path, rows = tmp_path_factory.mktemp("rows") / "a.npy", np.array(sorted(kept_rows), int)
    array = np.arange(600).reshape(200, 3)
    arrays.save_array(path, array)
    arrays.keep_rows(path, rows)
    np.testing.assert_array_equal(np.load(path), array[rows])


@given(st.lists(st.integers(0, 19), max_size=12), st.lists(st.integers(0, 9), min_size=1, max_size=5), st.slices(17))
def test_a_row_view_indexes_like_the_concatenated_array(first_rows, second_rows, key):
    first, second = np.arange(40).reshape(20, 2), -np.arange(20).reshape(10, 2)
    view = arrays.RowView([(first, np.array(first_rows, int)), (second, np.array(second_rows))])
    expected = np.concatenate([first[first_rows], second[second_rows]])
    for index in (key, -1, np.arange(len(expected))[::-1]):
        np.testing.assert_array_equal(view[index], expected[index])


def test_a_training_sample_covers_both_subsets_in_proportion(data):
    data.write_subset("labeled", np.zeros((90, 1, 2, 2), np.uint8))
    data.write_subset("unlabeled", np.ones((10, 1, 2, 2), np.uint8))
    assert data.sample_training_images(20)[:, 0, 0, 0].tolist() == [0] * 18 + [1] * 2
