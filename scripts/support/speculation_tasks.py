"""Prompts on which a lookup gains much, some and nothing."""

PASSAGE = (
    "The harbour town woke slowly on market days. Before sunrise the ferry brought crates of "
    "apples and cheese from the islands, and two brothers carried them up the steep lane to the "
    "square. Their mother kept the accounts in a green notebook that nobody else could read. By "
    "nine the stalls were full, the baker had sold his second batch, and children were chasing "
    "gulls along the sea wall. In the afternoon the wind turned, the awnings came down one after "
    "another, and the brothers rowed home with whatever was left, arguing about the price of pears."
)

CODE = '''\
def summarise(orders, customers):
    """Totals each customer's orders."""
    totals = {}
    for order in orders:
        customer = customers[order["customer_id"]]
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"] - order.get("discount", 0)
        totals[customer["name"]] = totals.get(customer["name"], 0) + amount
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [{"name": name, "total": round(total, 2)} for name, total in ranked]
'''

TASKS = {
    "repeat": f"Repeat this text word for word:\n\n{PASSAGE}",
    "edit": f"```python\n{CODE}```\n\nRewrite this code with `totals` renamed to `sums`.",
    "prose": "Write a story about a lighthouse keeper who finds a letter.",
}
