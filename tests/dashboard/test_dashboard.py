"""The dashboard in a browser. With TEST_SCREENSHOTS=FOLDER, it also saves pictures."""

import os
import re

from playwright.async_api import expect
from redis.asyncio import Redis

from tests.insights.records import record
from tests.insights.support import Agent, admin
from tests.support.cluster import cluster
from warmroute.index.server import embedded_server
from warmroute.insights.store import Limits, Store
from warmroute_bench.harness.clients import CAREFUL, CARELESS, run_clients
from warmroute_bench.harness.session import SCHEMA
from warmroute_bench.traffic.dialects import Tool

PHONE = {"width": 375, "height": 740}


async def look(page, name):
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not re.search(r"NaN|undefined|null|\[object", await page.inner_text("body"))
    if folder := os.environ.get("TEST_SCREENSHOTS"):
        await page.screenshot(path=f"{folder}/{name}.png", full_page=True)


def card(page, title):
    return page.get_by_role("region", name=title)


async def test_an_empty_router_shows_its_fleet_and_then_its_first_turn(tokenizer, page):
    async with cluster(tokenizer, 2) as router:
        await page.goto(router.admin_url)
        await expect(page.get_by_text("No requests yet")).to_be_visible()
        await expect(card(page, "Fleet")).to_contain_text("2 of 2 up")
        await look(page, "empty")
        await page.get_by_role("link", name="Conversations").click()
        await expect(page.get_by_text("No conversations yet")).to_be_visible()
        await Agent(router, headers={"X-NW-Conversation-ID": "hello"}).send()
        await page.get_by_role("link", name="hello").click()
        await expect(card(page, "Turn 1")).to_contain_text("no break")
        await look(page, "one-turn")
    await expect(page.get_by_role("alert")).to_contain_text("does not answer")


async def test_the_demos_clients_lead_from_a_costly_break_to_its_fix(tokenizer, page):
    async with cluster(tokenizer, 4, speed=4) as router:
        await run_clients(router.url, "sim", pause=0)
        await page.goto(router.admin_url)
        rows = card(page, "Clients").get_by_role("row")
        await expect(rows.filter(has_text=CAREFUL)).to_contain_text("none")
        await expect(rows.filter(has_text=CARELESS).locator(".chip")).to_have_count(3)
        await look(page, "overview")

        worst = (await admin(router, "breaks"))["breaks"][1]
        await card(page, "Costliest breaks").get_by_role("link").nth(1).click()
        await expect(page.locator(".fix")).to_have_text(worst["advice"])
        await expect(card(page, f"Why {worst['worker']}")).to_contain_text(worst["reason"])
        whole = await admin(router, f"conversations/{worst['conversation']['id']}")
        await expect(page.locator("button.column")).to_have_count(whole["turns"])
        await expect(page.locator(".column.broke i.recomputed")).to_have_count(whole["breaks"])
        await look(page, "conversation")

        await page.locator(".column[aria-pressed=true]").focus()
        for key in ("Home", "ArrowRight", "ArrowRight"):
            await page.keyboard.press(key)
        await expect(card(page, "Turn 3")).to_be_visible()
        await expect(page.locator("button.column").nth(2)).to_be_focused()

        background = "getComputedStyle(document.body).backgroundColor"
        light = await page.evaluate(background)
        await page.get_by_role("button", name="light and dark").click()
        assert await page.evaluate(background) != light
        await look(page, "conversation-dark")
        await page.set_viewport_size(PHONE)
        await look(page, "conversation-phone")
        await page.go_back()
        await expect(rows).to_have_count(3)
        await look(page, "overview-phone")


async def test_ten_thousand_conversations_are_paged_searched_and_ordered(tokenizer, page):
    async with (
        embedded_server() as url,
        Redis.from_url(url) as redis,
        cluster(tokenizer, 1, {"redis": url}) as router,
    ):
        store = Store(redis, Limits(3600))
        for start in range(0, 10_000, 200):
            numbers = range(start, start + 200)
            await store.write([record(n, f"agent-{n % 5}", n % 7 // 6 * n) for n in numbers])
        await store.write([record(77, lost=90_000 * (n == 590), read=n * 300) for n in range(600)])

        await page.goto(router.admin_url)
        await expect(card(page, "Costliest breaks").get_by_role("row").nth(1)).to_contain_text(
            "128k+"
        )
        await page.get_by_role("link", name="Conversations").click()
        await expect(page.locator("footer")).to_contain_text("1–50 of 10,000")
        await expect(page.locator("tbody tr")).to_have_count(50)
        await page.get_by_role("button", name="Next").click()
        await expect(page.locator("footer")).to_contain_text("51–100 of 10,000")
        await page.get_by_label("Order").select_option("lost")
        await expect(page.locator("tbody a").first).to_have_text("task-77")
        await look(page, "conversations")
        await page.get_by_label("Search").fill("TASK-4242")
        await expect(page.locator("tbody a")).to_have_text(["task-4242"])
        await expect(page.get_by_label("Search")).to_be_focused()
        await page.goto(f"{router.admin_url}/#/conversations/{77:016x}")
        await expect(card(page, "Last 500 turns").locator(".column")).to_have_count(500)
        await look(page, "long-conversation")


async def test_a_clients_strings_stay_text(tokenizer, page):
    markup = '<img src=x onerror="document.title=1">'
    async with cluster(tokenizer, 1) as router:
        headers = {"User-Agent": markup, "X-NW-Conversation-ID": f"{markup}{'w' * 200}"}
        agent = Agent(router, headers=headers)
        await agent.send()
        agent.session.tools.append(Tool(markup, "A tool.", SCHEMA))
        turn = await agent.step()
        for path in ("", "conversations", f"conversations/{turn['conversation']['id']}"):
            await page.goto(f"{router.admin_url}/#/{path}")
            await expect(page.locator("main")).to_contain_text(markup)
            await expect(page.locator("main img")).to_have_count(0)
            await look(page, "markup")
        await expect(card(page, "Turn 2")).to_contain_text(f"tool added: {markup}")
        await page.set_viewport_size(PHONE)
        await look(page, "markup-phone")


async def test_with_an_admin_token_the_page_asks_for_it_and_the_data_needs_it(tokenizer, page):
    async with cluster(tokenizer, 1, {"admin_token": "sésame"}) as router:
        for path in ("insights", "breaks", "conversations", "conversations/0", "workers"):
            async with router.http.get(f"{router.admin_url}/api/{path}") as response:
                assert response.status == 401
        await page.goto(router.admin_url)
        await page.get_by_label("Admin token").fill("wrong")
        await page.keyboard.press("Enter")
        await expect(page.get_by_text("not accepted")).to_be_visible()
        await look(page, "sign-in")
        await page.get_by_label("Admin token").fill("sésame")
        await page.keyboard.press("Enter")
        await expect(card(page, "Fleet")).to_be_visible()
        await page.reload()
        await expect(card(page, "Fleet")).to_be_visible()


async def test_with_insights_off_the_fleet_is_still_shown(tokenizer, page):
    async with cluster(tokenizer, 1, {"insights": False}) as router:
        await page.goto(router.admin_url)
        await expect(page.get_by_text("insights are off")).to_be_visible()
        await expect(card(page, "Fleet")).to_contain_text("worker-0")
