#include "text/quantization/passages.h"

namespace taper::text {

std::span<const std::string_view> text_openings() {
  static constexpr std::string_view kOpenings[] = {
    "The history of",
    "import os\n",
    "Officials said on Tuesday that",
    "Chapter 1\n\n",
    "This manual describes",
    "Theorem 2. Let",
    "I bought this last month and",
    "Abstract\n\nWe",
    "#include <stdio.h>\n",
    "Ingredients:\n",
    "Die Stadt liegt",
    "Section 4. The parties agree",
    "Patients with",
    "# Getting started\n\n",
    "\"Where were you?\" she asked.",
    "In economics,",
    "Question: How do I",
    "El gobierno anunció",
    "Parameters\n----------\n",
    "Last weekend we",
  };
  return kOpenings;
}

std::span<const std::string_view> chat_requests() {
  static constexpr std::string_view kRequests[] = {
    "Explain in detail how vaccines work.",
    "Write a function that merges two sorted lists, and explain it.",
    "Write a long story about a lighthouse keeper.",
    "A train goes 180 km in 2.5 hours. How long does it need for 450 km? Show each step.",
    "Draft an email that asks my landlord to repair the heating.",
    "Plan three days in Lisbon for a family with children.",
  };
  return kRequests;
}

std::string_view calibration_passage() {
  return R"(The city council voted 7 to 2 on Tuesday to close the old bridge to cars for eighteen months. Engineers had found cracks in three of its eleven piers, and the repairs are expected to cost $42.5 million. "We can't wait for another winter," said Mayor Elena Okafor. Shop owners on the east bank warned that they would lose a third of their customers.

Mitochondria convert the energy in nutrients into adenosine triphosphate (ATP). Electrons pass along a chain of proteins in the inner membrane, which pump protons across it. The protons then flow back through an enzyme that turns like a turbine. Cells with high demands, such as those of the heart muscle, contain thousands of these organelles.

I really wanted to like this movie, but it's a mess. The first half hour is funny and the two leads have great chemistry. After that the plot falls apart, the jokes get mean, and the ending makes no sense at all. Two stars, and one of them is for the dog!

To install the server, unpack the archive and run `./configure --prefix=/usr/local`, followed by `make install`. The daemon reads /etc/app/config.yaml when it starts, and listens on port 8080 unless the variable APP_PORT is set. If the connection is refused, check that the firewall allows TCP traffic, and look for errors in the log.

She had not meant to stay so long. The rain had started while they were still at the table, and by the time her brother found the key to the boathouse, the lake had turned the colour of slate. "You could have written," he said, not looking at her. "I did," she answered. "Twice. You never opened them."

What is the tallest mountain in Africa? How long should I boil an egg? Who won the World Cup in 1998? Why does my laptop get hot when it's charging? Can dogs eat grapes? Where is the nearest pharmacy that's open on Sunday? cheap flights from Chicago to Tokyo in March

Revenue for the third quarter rose 8.4% to €1.92 billion, while the operating margin fell from 14.1% to 12.7% because of higher freight costs. The board proposed a dividend of 35 cents a share. Analysts had expected the central bank to hold interest rates, and bond yields jumped when it raised them by a quarter of a point.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

SELECT name, COUNT(*) AS orders FROM customers JOIN sales ON sales.customer_id = customers.id GROUP BY name;

The Mongol Empire was founded in 1206, when an assembly of tribes proclaimed Temüjin as Genghis Khan. Within seventy years it reached from Korea to the borders of Hungary. Its rulers protected merchants, kept a network of relay stations, and tolerated most religions, but their sieges destroyed cities such as Merv and Baghdad.

The tenant shall pay the rent on or before the first day of each month. Either party may terminate this agreement by giving sixty (60) days' written notice. Nothing in this clause limits any liability for negligence, and any dispute arising under it shall be decided by the courts of the state in which the property lies.

Heat two tablespoons of olive oil in a heavy pan. Add the onion and a pinch of salt, and cook gently for 10 minutes. Stir in the garlic, cumin and 400 g of chopped tomatoes, then simmer until thick. Serve hot with rice, yoghurt and plenty of fresh coriander.

Die Bibliothek bleibt wegen Bauarbeiten bis Ende August geschlossen. Ausgeliehene Bücher können im Rathaus zurückgegeben werden. Le train de nuit pour Marseille partira avec vingt minutes de retard, et nous vous prions de nous en excuser. Mañana por la tarde habrá tormentas en el norte del país, aunque las temperaturas seguirán siendo altas. Завтра утром мы поедем в деревню к бабушке. 这家餐厅的菜很好吃,价格也不贵。明日は雨が降るそうです。

A 58-year-old man came to the emergency department with chest pain and shortness of breath. His blood pressure was 150/95 mmHg, and he had a history of type 2 diabetes. An electrocardiogram showed no acute changes. He was given aspirin and admitted for observation, and his symptoms resolved overnight.

Let f be a continuous function on the interval [a, b], and suppose that f(a) < 0 < f(b). Then there is a point c at which f(c) = 0. To find it, halve the interval and keep the half on which the sign changes. After n steps the error is at most (b - a) / 2^n.

hey, are you still coming tonight? we're meeting at Sam's around 8, bring snacks lol. Sorry, can't make it, stuck at work again :( maybe next week? No worries!! Dear Ms. Patel, thank you for your order #20417. Unfortunately the blue jacket is out of stock, and we have refunded your card.

United scored twice in the last ten minutes to beat Valencia 3-2 and reach the semi-finals. The visitors had led since a penalty in the first half, but tired badly after their captain was sent off. It was the club's ninth win in a row, and the coach called it the best night of his career.

These headphones are excellent for the price. The battery lasts about 30 hours, they pair instantly with my phone, and the sound is warm and clear. My only complaint is that the case feels flimsy. I would happily recommend them to anyone who commutes.

Philosophers disagree about whether a person can be responsible for an act that was fully determined by earlier causes. Some hold that freedom needs only the absence of coercion. Others reply that a choice is not truly ours unless we could have chosen otherwise, and that blame would then be a kind of mistake.

Glaciers in the Andes have lost more than a quarter of their area since the 1980s. Millions of people in Peru and Bolivia depend on their meltwater in the dry season. Researchers at the University of Zurich compared satellite images with measurements on the ground, and found that the retreat is fastest below 5,000 metres.
)";
}

std::string_view evaluation_passage() {
  return R"(Before the railways, every town kept its own time. Noon was the moment when the sun stood highest, so the clocks of a port on the west coast ran some minutes behind those of the capital, and nobody minded, because nobody could travel fast enough to notice. Timetables changed that. A passenger who set his watch at one end of the line would miss his connection at the other, and two drivers who disagreed about the hour might find themselves on the same track. The companies therefore chose one time for the whole network, and sent it down the telegraph wires each morning. Some towns resisted for decades, and put a second minute hand on the church clock.

A honeybee that has found a good patch of flowers returns to the hive and dances. She runs in a straight line across the comb, shaking her body from side to side, then circles back and does it again. The angle of the run tells the other bees which way to fly in relation to the sun, and its length tells them how far to go. Since the hive is dark, her followers cannot see the dance. They crowd around her and feel it with their antennae. The better the food, the longer she keeps dancing, so the colony sends most of its workers to the richest places without any single bee having compared them.

When a program asks for a file, the operating system first looks in memory, where it keeps copies of the blocks that were read most recently. If the data is there, the request takes a few microseconds. Otherwise the program has to wait for the disk. Writing works in a similar way: the new data goes into memory at once, and reaches the disk some seconds later. This makes most programs much faster, but it also means that a power cut can lose work that seemed to have been saved. A database cannot accept that risk, so it asks the system to confirm that each change is on the disk before it reports success.

My grandfather repaired shoes for forty years in a shop no wider than a hallway. He knew most of his customers by their heels, and claimed that he could tell a nurse from a waiter without looking up. When I was nine he let me sort the nails, and paid me with a coin and half of his sandwich. I remember the smell of glue, the radio that only received one station, and the shelf of boots that nobody had ever come back for. He polished those too, every spring. When I asked him why, he said that their owners might have been delayed, and that it would be a shame if they found them dusty.

Prices rise when people want to buy more than firms can produce, or when the cost of producing things goes up. A little inflation does no great harm, as wages usually follow it. The trouble begins when everyone expects it to continue. Workers then ask for larger raises, shops mark up their goods in advance, and the expectation makes itself come true. Lenders lose, because they are repaid in money that buys less, and so do people who live on a fixed pension. Bringing inflation down again is slow and unpopular, since the usual cure is to make borrowing so expensive that businesses stop hiring.

Bread needs only flour, water, salt and yeast, and most of the skill lies in waiting. Mix the ingredients until no dry flour remains, cover the bowl, and leave it for half an hour. Then fold the dough over itself a few times, and let it rise until it has roughly doubled. A cold kitchen will slow it down, which improves the flavour. Shape the loaf gently, so as not to press out the gas, and bake it in the hottest oven that you have. It is done when the crust is deep brown and the bottom sounds hollow. Let it cool before you cut it, or the inside will be sticky.

The rescue team reached the village shortly after dawn, having walked through the night because the road had been washed away. About two hundred residents were sheltering in the school, which stands on higher ground. No one was seriously hurt, but the flood had spoiled the wells and most of the stored grain. The regional governor said that helicopters would bring drinking water as soon as the clouds lifted. Several farmers told reporters that they had warned the authorities about the state of the dam for years, and that an inspection planned for last summer had never taken place.

Light from the nearest large galaxy has been travelling for more than two million years when it enters our eyes, so we see that galaxy as it was before there were any modern humans. Astronomers make use of this delay. By looking at objects that are farther and farther away, they can watch the universe at earlier and earlier ages, much as a geologist reads the layers in a cliff. The most distant galaxies appear small, irregular and full of young stars. Beyond them lies a faint glow that comes from every direction, which was released when the universe first became cool enough to be transparent.

A jury is not asked whether the defendant is probably guilty. It is asked whether the evidence leaves any reasonable doubt, and if it does, the defendant must go free. This rule lets some criminals escape, and it is meant to. The state has police, laboratories and lawyers at its disposal, while the accused may have nothing but his own word. A wrongful conviction also does a double harm, since it punishes an innocent person and ends the search for the real offender. In a dispute between two neighbours over a fence, by contrast, the court simply decides whose story is more likely.

People who learn a musical instrument often practise by playing a piece from beginning to end, stumbling at the same bar each time. Teachers advise the opposite. Find the few notes that go wrong, play them so slowly that a mistake is impossible, and only then bring them back up to speed. Short sessions on many days work better than one long session, partly because the brain goes on strengthening a new skill during sleep. The method feels less like making music, and progress seems slower at first. After a month, however, the difference is usually plain to anyone who is listening.
)";
}

}  // namespace taper::text
