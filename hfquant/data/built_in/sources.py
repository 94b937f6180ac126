"""The example inputs that a card shows for a summariser or a translator, written for hfquant."""

ARTICLES = (
    "The ferry to the islands will run all winter, the council said on Monday. Until now it has stopped in October, "
    "and residents have relied on a weekly plane. Fares will not change.",
    "A bakery in Hamburg has won the national bread prize for its dark rye loaf. Maria Keller founded it in 1987 with "
    "a loan from her aunt. She plans to open a second shop in May.",
)
SENTENCES = {
    "en": ("The ferry leaves at noon.", "We bought bread and cheese at the market."),
    "de": ("Die Fähre legt um zwölf Uhr ab.", "Wir haben auf dem Markt Brot und Käse gekauft."),
    "es": ("El ferri sale al mediodía.", "Compramos pan y queso en el mercado."),
    "fr": ("Le ferry part à midi.", "Nous avons acheté du pain et du fromage au marché."),
    "it": ("Il traghetto parte a mezzogiorno.", "Abbiamo comprato pane e formaggio al mercato."),
    "ja": ("フェリーは正午に出発します。", "市場でパンとチーズを買いました。"),
    "nl": ("De veerboot vertrekt om twaalf uur.", "We hebben brood en kaas op de markt gekocht."),
    "pt": ("O barco parte ao meio-dia.", "Comprámos pão e queijo no mercado."),
    "ru": ("Паром отправляется в полдень.", "Мы купили на рынке хлеб и сыр."),
    "zh": ("渡轮中午出发。", "我们在市场买了面包和奶酪。"),
}
