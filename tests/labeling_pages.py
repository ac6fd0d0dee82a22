"""Operate the labelling page through Playwright."""

from playwright.sync_api import expect


def wait_until_ready(page):
    expect(page.locator("#confirm:enabled, #done:visible")).to_have_count(1)


def press_key(page, key):
    page.keyboard.press(key)
    wait_until_ready(page)


def get_grid_paths(page):
    return [tile.get_attribute("title") for tile in page.locator("#grid button").all()]
